#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/reading/local_copy.h"

namespace stepwell {

// A checkpoint as a verified folder on this host that from_pretrained can load: its own if that
// will do, or else a temporary one. That has the checkpoint's files under their own names, for
// readers of the manifest, and beside them the joined model if any of it is in pieces.
class LocalFolder {
 public:
  LocalFolder(std::shared_ptr<Store> store, Env env, CheckpointReader& reader);
  ~LocalFolder();
  LocalFolder(const LocalFolder&) = delete;
  LocalFolder& operator=(const LocalFolder&) = delete;

  // After a failure it can be called again.
  [[nodiscard]] std::filesystem::path get(bool state);

 private:
  [[nodiscard]] bool lies_together(bool state) const;
  void begin();
  void bring(std::size_t index);
  void join(CheckpointReader& from);
  void join_downloaded();
  void hand_back() const;

  std::shared_ptr<Store> store_;
  Env env_;
  CheckpointReader& reader_;
  bool needs_joining_;
  std::unique_ptr<LocalCopy> copy_;
  std::string mirror_;  // where in `copy_` the checkpoint's own folder is mirrored, if it is
  std::map<std::string, std::size_t> brought_;  // into `copy_`: files by name
  std::set<std::string> own_names_;             // in the folder, which no evaluator has made
};

}  // namespace stepwell
