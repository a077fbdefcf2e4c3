#pragma once

#include <filesystem>
#include <string_view>

#include "base/temporary_folder.h"
#include "storage/stores/store.h"

namespace stepwell {

// A temporary folder of copies and links, which goes with this object.
class LocalCopy {
 public:
  [[nodiscard]] const std::filesystem::path& path() const { return folder_.path(); }

  // In bounded memory. After a failure there is no file of that name.
  void copy(std::string_view name, const ByteSource& source) const;

  void link(std::string_view name, const std::filesystem::path& target) const;

 private:
  [[nodiscard]] std::filesystem::path make_room_for(std::string_view name) const;

  TemporaryFolder folder_{"a local copy of a checkpoint"};
};

}  // namespace stepwell
