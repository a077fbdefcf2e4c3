#include "tools/sweep/params.h"

#include "base/json.h"

namespace stepwell::sweep {
namespace {

Json typed_param(const std::string& text) try {
  const Json value = parse_json(text, ErrorCode::kInvalid, "a parameter");
  return value.is_string() ? Json(text) : value;
} catch (const Error&) {
  return text;
}

}  // namespace

std::string params_to_json(const Settings& params) {
  Json object = Json::object();
  for (const auto& [key, text] : params) object[key] = typed_param(text);
  return ascii_json(object);
}

}  // namespace stepwell::sweep
