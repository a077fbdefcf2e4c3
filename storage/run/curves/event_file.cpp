#include "storage/run/curves/event_file.h"

#include <bit>
#include <cmath>
#include <optional>

#include "base/hash.h"

namespace stepwell {
namespace {

static_assert(std::endian::native == std::endian::little);

// Protocol Buffers keys: a field's number times 8, plus its wire type.
constexpr char kEventWallTime = (1 << 3) | 1;
constexpr char kEventStep = (2 << 3) | 0;
constexpr char kEventFileVersion = (3 << 3) | 2;
constexpr char kEventSummary = (5 << 3) | 2;
constexpr char kEventSessionLog = (7 << 3) | 2;
constexpr char kSessionStatus = (1 << 3) | 0;
constexpr char kSummaryValue = (1 << 3) | 2;
constexpr char kValueTag = (1 << 3) | 2;
constexpr char kValueSimple = (2 << 3) | 5;

constexpr char kSessionStart = 1;

std::uint32_t masked_crc(std::string_view bytes) {
  return std::rotr(crc32c(bytes_of(bytes)), 15) + 0xa282ead8U;
}

template <typename Number>
void put_fixed(std::string& out, Number number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof number);
}

template <typename Number>
Number get_fixed(std::string_view bytes) {
  Number number{};
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

void put_varint(std::string& out, std::uint64_t number) {
  for (; number >= 0x80; number >>= 7U) out += static_cast<char>(number | 0x80U);
  out += static_cast<char>(number);
}

void put_bytes(std::string& out, char key, std::string_view bytes) {
  out += key;
  put_varint(out, bytes.size());
  out += bytes;
}

void append_event(std::string& file, std::int64_t unix_ms, std::int64_t step, char key,
                  std::string_view what) {
  std::string event(1, kEventWallTime);
  put_fixed(event, static_cast<double>(unix_ms) / 1000);
  event += kEventStep;
  put_varint(event, static_cast<std::uint64_t>(step));
  put_bytes(event, key, what);
  append_record(file, event);
}

// Walks the fields of a message, up to the first that is malformed.
class ProtoFields {
 public:
  explicit ProtoFields(std::string_view message) : rest_(message) {}

  bool next() {
    if (!take_varint(key)) return false;
    const std::uint64_t type = key & 7U;
    if (type == 0) return take_varint(number);
    std::uint64_t size = type == 1 ? 8 : 4;
    if (type == 2 ? !take_varint(size) : type != 1 && type != 5) return false;
    if (size > rest_.size()) return false;
    bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return true;
  }

  std::uint64_t key = 0;
  std::uint64_t number = 0;
  std::string_view bytes;

 private:
  bool take_varint(std::uint64_t& out) {
    out = 0;
    for (unsigned shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<std::uint8_t>(rest_.front());
      rest_.remove_prefix(1);
      out |= static_cast<std::uint64_t>(byte & 0x7FU) << shift;
      if (byte < 0x80) return true;
    }
    return false;
  }

  std::string_view rest_;
};

void decode_summary(std::string_view summary, Metrics& values) {
  for (ProtoFields item(summary); item.next();) {
    if (item.key != kSummaryValue) continue;
    std::string_view name;
    std::optional<float> value;
    for (ProtoFields field(item.bytes); field.next();) {
      if (field.key == kValueTag) name = field.bytes;
      if (field.key == kValueSimple) value = get_fixed<float>(field.bytes);
    }
    if (value) values[std::string(name)] = *value;
  }
}

CurveRow decode_event(std::string_view event) {
  CurveRow row;
  for (ProtoFields field(event); field.next();) {
    if (field.key == kEventWallTime)
      row.unix_ms = std::llround(get_fixed<double>(field.bytes) * 1e3);
    if (field.key == kEventStep) row.step = static_cast<std::int64_t>(field.number);
    if (field.key == kEventSummary) decode_summary(field.bytes, row.values);
  }
  return row;
}

}  // namespace

void merge_row(CurveTable& table, CurveRow row) {
  CurveRow& place = table[row.step];
  row.values.merge(place.values);
  place = std::move(row);
}

void append_record(std::string& file, std::string_view event) {
  put_fixed<std::uint64_t>(file, event.size());
  put_fixed(file, masked_crc(std::string_view(file).substr(file.size() - 8)));
  file += event;
  put_fixed(file, masked_crc(event));
}

void append_file_version(std::string& file, std::int64_t unix_ms) {
  append_event(file, unix_ms, 0, kEventFileVersion, "brain.Event:2");
}

void append_restart(std::string& file, std::int64_t unix_ms, std::int64_t step) {
  append_event(file, unix_ms, step, kEventSessionLog, std::string{kSessionStatus, kSessionStart});
}

void append_row(std::string& file, const CurveRow& row) {
  std::string summary;
  for (const auto& [name, value] : row.values) {
    std::string item;
    put_bytes(item, kValueTag, name);
    item += kValueSimple;
    put_fixed(item, static_cast<float>(value));
    put_bytes(summary, kSummaryValue, item);
  }
  append_event(file, row.unix_ms, row.step, kEventSummary, summary);
}

std::vector<CurveRow> decode_rows(std::string_view file) {
  std::vector<CurveRow> rows;
  while (file.size() >= kRecordHead + kRecordTail) {
    const auto size = get_fixed<std::uint64_t>(file);
    if (get_fixed<std::uint32_t>(file.substr(8)) != masked_crc(file.substr(0, 8))) break;
    if (size > file.size() - kRecordHead - kRecordTail) break;
    const std::string_view event = file.substr(kRecordHead, size);
    if (get_fixed<std::uint32_t>(file.substr(kRecordHead + size)) != masked_crc(event)) break;
    file.remove_prefix(kRecordHead + size + kRecordTail);
    CurveRow row = decode_event(event);
    if (row.step >= 0 && !row.values.empty()) rows.push_back(std::move(row));
  }
  return rows;
}

}  // namespace stepwell
