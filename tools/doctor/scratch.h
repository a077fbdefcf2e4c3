#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "base/interruption.h"
#include "storage/stores/store.h"

namespace stepwell {

// A folder of the doctor's own below a location. Thread-safe.
class Scratch {
 public:
  // Touches nothing yet. `interruption` must outlive this object.
  Scratch(std::shared_ptr<Store> store, Env env, const Interruption& interruption,
          std::string folder);

  [[nodiscard]] Store& store() const { return *store_; }
  [[nodiscard]] const Env& env() const { return env_; }
  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] const Interruption& interruption() const { return interruption_; }

  // The key for `name`, which is noted for removal. Throws kInterrupted.
  [[nodiscard]] std::string key(const std::string& name);

  // Removes all objects in the folder, the folder, and the local folders that were made for it.
  void remove();

 private:
  std::shared_ptr<Store> store_;
  Env env_;
  const Interruption& interruption_;
  std::string folder_;
  std::vector<std::filesystem::path> new_folders_;  // innermost first
  std::mutex mutex_;
  std::set<std::string> keys_;
};

}  // namespace stepwell
