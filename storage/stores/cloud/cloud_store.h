#pragma once

#include <memory>
#include <string_view>

#include "storage/stores/store.h"

namespace stepwell {

// `path` is "bucket/prefix". Settings come from the environment and the vendor's files as they are
// now; nothing is sent until the store is used. Throws kInvalid for bad settings.
[[nodiscard]] std::shared_ptr<Store> open_s3_store(std::string_view path, const Env& env);
[[nodiscard]] std::shared_ptr<Store> open_gcs_store(std::string_view path, const Env& env);

}  // namespace stepwell
