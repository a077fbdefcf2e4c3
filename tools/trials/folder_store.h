#pragma once

#include <memory>
#include <string>

#include "storage/stores/store.h"

namespace stepwell {

enum class Syncing {
  kYes,
  kNo,  // only for a reader that changes nothing because of what it reads
};

// One folder of `root` as a store of its own. It shares the root's connections and credentials.
[[nodiscard]] std::shared_ptr<Store> folder_store(std::shared_ptr<Store> root, std::string folder,
                                                  Syncing syncing = Syncing::kYes);

}  // namespace stepwell
