#include "storage/run/log/fields.h"

#include <algorithm>

#include "base/error.h"

namespace stepwell {
namespace {

// Small enough that a few of them can be added up in nanoseconds.
constexpr std::chrono::milliseconds kLongest = std::chrono::years(20);

}  // namespace

Fields::Fields(const Json& object) : object_(object.get_ptr<const Json::object_t*>()) {
  if (object_ == nullptr) throw Error(ErrorCode::kDamaged, "a JSON object was expected");
}

void Fields::refuse(const char* key) {
  throw make_error(ErrorCode::kDamaged, "the field '{}' is missing or has a bad value", key);
}

const Json* Fields::find(const char* key) const {
  const auto found = object_->find(std::string_view(key));
  return found == object_->end() || found->second.is_null() ? nullptr : &found->second;
}

Fields Fields::object(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr || !value->is_object()) refuse(key);
  return Fields(*value);
}

const Json::array_t& Fields::array(const char* key) const {
  static const Json::array_t empty;
  const Json* value = find(key);
  if (value == nullptr) return empty;
  if (!value->is_array()) refuse(key);
  return value->get_ref<const Json::array_t&>();
}

bool Fields::flag(const char* key) const {
  const Json* value = find(key);
  if (value != nullptr && !value->is_boolean()) refuse(key);
  return value != nullptr && value->get<bool>();
}

std::int64_t Fields::integer(const char* key, std::int64_t low, std::int64_t high) const {
  std::int64_t number = 0;
  if (const Json* value = find(key)) {
    if (!value->is_number_integer()) refuse(key);
    number = value->get<std::int64_t>();
    if (value->is_number_unsigned() && number < 0) refuse(key);
  }
  if (number < low || number > high) refuse(key);
  return number;
}

int Fields::small_integer(const char* key) const {
  return static_cast<int>(integer(key, 0, std::numeric_limits<int>::max()));
}

Duration Fields::milliseconds(const char* key) const {
  return std::chrono::milliseconds(integer(key, 0, kLongest.count()));
}

std::string Fields::text(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_string()) refuse(key);
  return value->get_ref<const std::string&>();
}

std::vector<std::string> Fields::texts(const char* key) const {
  std::vector<std::string> all;
  for (const Json& item : array(key)) {
    if (!item.is_string()) refuse(key);
    all.push_back(item.get_ref<const std::string&>());
  }
  return all;
}

Settings Fields::settings(const char* key) const {
  Settings all;
  if (!has(key)) return all;
  for (const auto& [name, value] : *object(key).object_) {
    if (!value.is_string()) refuse(key);
    all[name] = value.get_ref<const std::string&>();
  }
  return all;
}

Metrics Fields::metrics(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  try {
    return metrics_from_json(*value);
  } catch (const Json::exception&) {
    refuse(key);
  }
}

std::string Fields::name(const char* key) const {
  std::string value = text(key);
  if (value.empty()) refuse(key);
  return value;
}

std::string Fields::token(const char* key, std::size_t fewest, std::size_t most) const {
  std::string value = text(key);
  if (value.size() < fewest || value.size() > most ||
      value.find_first_not_of("0123456789abcdef") != std::string::npos) {
    refuse(key);
  }
  return value;
}

CheckpointId Fields::id(const char* key) const {
  std::optional<CheckpointId> parsed = CheckpointId::parse(text(key));
  if (!parsed) refuse(key);
  return std::move(*parsed);
}

std::vector<CheckpointId> Fields::ids(const char* key) const {
  std::vector<CheckpointId> all;
  for (const std::string& item : texts(key)) {
    std::optional<CheckpointId> parsed = CheckpointId::parse(item);
    if (!parsed) refuse(key);
    all.push_back(std::move(*parsed));
  }
  return all;
}

std::int64_t to_milliseconds(Duration duration) {
  const Duration bounded = std::clamp<Duration>(duration, Duration::zero(), kLongest);
  return std::chrono::ceil<std::chrono::milliseconds>(bounded).count();
}

}  // namespace stepwell
