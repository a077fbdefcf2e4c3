#include "storage/run/curves/copy_curves.h"

#include "storage/run/curves/job_record.h"
#include "storage/run/curves/score_curves.h"

namespace stepwell {
namespace {

void copy_event_folder(Store& from, Store& to, const Env& env, std::string_view folder) {
  std::map<std::string, std::uint64_t> sizes;
  for (const EventFile& file : list_event_files(to, folder)) sizes[file.key] = file.size;
  for (const EventFile& file : list_event_files(from, folder)) {
    if (file.size <= sizes[file.key]) continue;
    env.clock->sleep(Duration::zero());  // where an interruption shows
    const std::optional<std::string> content = from.read(file.key, kMaxEventFileBytes);
    if (content) to.write(file.key, MemorySource(bytes_of(*content)));
  }
}

}  // namespace

void copy_curves(Store& from, Store& to, const Env& env) {
  // First, since a job takes its place in the order of the event files from these.
  for (const JobName& job : list_jobs(from)) {
    env.clock->sleep(Duration::zero());
    const std::optional<std::string> record = from.read(job.key(), kMaxJobRecordBytes);
    if (record && to.read(job.key(), kMaxJobRecordBytes) != record) {
      to.write(job.key(), MemorySource(bytes_of(*record)));
    }
  }
  copy_event_folder(from, to, env, kTrainingFolder);
  for (const auto& [folder, evaluator] : list_score_folders(from)) {
    copy_event_folder(from, to, env, folder);
  }
}

}  // namespace stepwell
