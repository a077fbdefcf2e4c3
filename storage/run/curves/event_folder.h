#pragma once

#include <limits>
#include <memory>

#include "storage/run/curves/event_file.h"
#include "storage/stores/store.h"

// A folder of event files, which TensorBoard shows as one run. It reads them in the order of their
// names, and each writer replaces what the ones before it have from some step on.
namespace stepwell {

inline constexpr std::string_view kCurvesFolder = "curves";
inline constexpr std::string_view kTrainingFolder = "curves/train";
inline constexpr std::uint64_t kMaxEventFileBytes = 1024 * kMiB;

struct EventSource {
  std::int64_t number = 0;  // above those of the writers before it
  std::string token;
  std::int64_t from = 0;  // the step from which it replaces them
};

struct EventFile {
  std::string key;
  std::uint64_t size = 0;
  EventSource source;
  std::int64_t below = std::numeric_limits<std::int64_t>::max();  // its later steps are replaced
};

// The files that stepwell wrote, in order.
[[nodiscard]] std::vector<EventFile> list_event_files(Store& store, std::string_view folder);

// Sets `below`, and leaves out the files that are replaced altogether.
[[nodiscard]] std::vector<EventFile> still_shown(std::vector<EventFile> files);

// The rows below `file.below`.
[[nodiscard]] std::vector<CurveRow> read_rows(Store& store, const EventFile& file);

// One writer's files. It goes on to a new one when that is cheaper than extending the last.
class EventWriter {
 public:
  EventWriter(std::shared_ptr<Store> store, Env env, std::string folder, EventSource source);

  [[nodiscard]] const EventSource& source() const { return source_; }

  void add(const CurveRow& row);

  // After a failure, the next call writes what this one could not.
  void flush();

 private:
  std::shared_ptr<Store> store_;
  Env env_;
  std::string folder_;
  EventSource source_;
  int part_ = 0;
  std::string content_;  // of the current file
  std::size_t stored_ = 0;
  Instant stored_at_;
};

}  // namespace stepwell
