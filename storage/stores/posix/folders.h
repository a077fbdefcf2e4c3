#pragma once

#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "storage/stores/posix/file.h"

// Opening, making, syncing and walking the folders of a run.
namespace stepwell::posix {

// The run's own folder, then each one on the way down to `folder`, which is a key or empty. Links
// are followed on the way to the run, but not inside it.
struct FolderChain {
  enum class End { kReached, kAbsent, kLink };

  [[nodiscard]] static FolderChain open(const std::string& root, std::string_view folder);

  // Makes what is missing. Throws kInvalid at a link, since nothing behind it would ever be
  // removed, and kNotFound if the root is absent but `existed`.
  [[nodiscard]] static FolderChain make(const std::string& root, std::string_view folder,
                                        bool existed);

  [[nodiscard]] const Descriptor& last() const { return folders.back(); }

  std::vector<Descriptor> folders;
  End end = End::kReached;
  std::string path;  // where it ended
};

// Syncs a folder and every name that leads to it. Thread-safe.
class FolderSyncer {
 public:
  void sync(const FolderChain& chain);

 private:
  // Held open, so that no folder made later can get the same number.
  struct Known {
    Descriptor folder;
    struct stat identity;
  };

  [[nodiscard]] bool name_is_durable(const struct stat& folder);
  void remember(const Descriptor& folder);

  std::mutex mutex_;
  std::deque<Known> known_;  // the most recently used first
};

[[nodiscard]] std::vector<ListItem> list_folder(const Descriptor& folder,
                                                const ListOptions& options);

void remove_temporary_files(const Descriptor& folder);

// Removes the temporary files and empty folders below `folder`.
void tidy_below(const Descriptor& folder);

// A folder that is not empty, or is gone, is no error.
void remove_if_empty(int parent, const std::string& name);

}  // namespace stepwell::posix
