#include <stepwell/reader.h>

#include <set>

#include "base/error.h"
#include "c_api/boundary.h"

namespace stepwell::c_api {

// Holds what a stepwell_checkpoint_info points to.
class Description {
 public:
  explicit Description(CheckpointInfo info) : info_(std::move(info)) {
    for (const auto& [name, value] : info_.metrics) metrics_.push_back({name.c_str(), value});
    metrics_.push_back({});
  }

  // The names stay where they are in a move, but not in a copy.
  Description(Description&&) noexcept = default;

  void write_to(stepwell_checkpoint_info* given) const {
    write_sized({.id = info_.id.c_str(),
                 .step = info_.step,
                 .path = info_.path.c_str(),
                 .bytes = info_.bytes,
                 .metrics = metrics_.data(),
                 .published_unix_ms = info_.published_unix_ms,
                 .ranks = info_.ranks,
                 .writer = info_.writer,
                 .best = info_.best ? 1 : 0},
                given, "stepwell_checkpoint_info");
  }

 private:
  CheckpointInfo info_;
  std::vector<stepwell_metric> metrics_;
};

}  // namespace stepwell::c_api

// NOLINTBEGIN(readability-identifier-naming)
struct stepwell_reader {
  stepwell::RunReader reader;
  std::vector<stepwell::c_api::Description> listed{};
};

struct stepwell_follower {
  stepwell::Follower follower;
};

struct stepwell_checkpoint {
  explicit stepwell_checkpoint(stepwell::Checkpoint opened) : checkpoint(std::move(opened)) {
    for (const stepwell::TensorInfo& tensor : tensors) {
      std::vector<const char*>& names = aliases.emplace_back();
      for (const std::string& alias : tensor.aliases) names.push_back(alias.c_str());
      names.push_back(nullptr);
    }
  }

  stepwell::Checkpoint checkpoint;
  stepwell::c_api::Description description{checkpoint.info()};
  stepwell::Settings metadata = checkpoint.metadata();
  std::vector<stepwell::TensorInfo> tensors = checkpoint.tensors();
  std::vector<std::vector<const char*>> aliases;  // of each tensor
  std::set<std::string> folders;                  // that were handed out
};
// NOLINTEND(readability-identifier-naming)

namespace stepwell::c_api {
namespace {

FollowOptions to_follow_options(const stepwell_reader_options* given) {
  if (given == nullptr) return {};
  const stepwell_reader_options known = read_sized(given, "stepwell_reader_options");
  FollowOptions options{
      .reader = {.name = text_or_empty(known.name), .log = to_log_sink(known.log, known.context)},
      .latest_only = known.latest_only != 0,
      .forever = known.forever != 0};
  ReaderOptions& reader = options.reader;
  reader.pin_timeout = to_duration(known.pin_timeout, "pin_timeout", reader.pin_timeout);
  if (known.interrupted != nullptr) {
    reader.interrupted = [known] { return known.interrupted(known.context) != 0; };
  }
  if (known.timeout != 0) options.timeout = to_duration(known.timeout, "timeout");
  return options;
}

template <typename Item>
const Item& item_at(const std::vector<Item>& items, std::size_t index, const char* what) {
  if (index < items.size()) return items[index];
  throw invalid("there is no {} {}: there are {}, counted from 0", what, index, items.size());
}

// The elements of the caller's array are as large as the caller's header made them.
std::vector<TensorTarget> to_targets(const stepwell_tensor* tensors, std::size_t count) {
  std::vector<TensorTarget> targets;
  for (const stepwell_tensor* given = tensors; targets.size() < count;) {
    const stepwell_tensor tensor = read_sized(given, "stepwell_tensor");
    TensorView view = to_view(tensor);
    targets.push_back({tensor.name, std::move(view),
                       tensor.start != nullptr ? to_shape(tensor.start, tensor.dims) : Shape{},
                       tensor.rank != nullptr ? std::optional(*tensor.rank) : std::nullopt});
    given = reinterpret_cast<const stepwell_tensor*>(reinterpret_cast<const char*>(given) +
                                                     tensor.size);
  }
  return targets;
}

}  // namespace
}  // namespace stepwell::c_api

using namespace stepwell;
using namespace stepwell::c_api;

stepwell_status stepwell_reader_create(const char* location, const stepwell_reader_options* options,
                                       stepwell_reader** reader) {
  return give_handle(reader, [&] {
    return new stepwell_reader{
        RunReader(required(location, "the location"), to_follow_options(options).reader)};
  });
}

void stepwell_reader_destroy(stepwell_reader* reader) { delete reader; }

stepwell_status stepwell_reader_list(stepwell_reader* reader, size_t* count) {
  return catching([&] {
    required(count, "the place for the count");
    std::vector<CheckpointInfo> all = required(reader, "the reader")->reader.list();
    reader->listed.clear();
    for (CheckpointInfo& info : all) reader->listed.emplace_back(std::move(info));
    *count = reader->listed.size();
  });
}

stepwell_status stepwell_reader_listed(const stepwell_reader* reader, size_t index,
                                       stepwell_checkpoint_info* info) {
  return catching([&] {
    item_at(required(reader, "the reader")->listed, index, "listed checkpoint").write_to(info);
  });
}

stepwell_status stepwell_reader_open(stepwell_reader* reader, const char* which,
                                     stepwell_checkpoint** checkpoint) {
  return give_handle(checkpoint, [&] {
    return new stepwell_checkpoint(
        required(reader, "the reader")->reader.open(required(which, "the checkpoint's name")));
  });
}

stepwell_status stepwell_follower_create(const char* location,
                                         const stepwell_reader_options* options,
                                         stepwell_follower** follower) {
  return give_handle(follower, [&] {
    return new stepwell_follower{
        Follower(required(location, "the location"), to_follow_options(options))};
  });
}

void stepwell_follower_destroy(stepwell_follower* follower) { delete follower; }

stepwell_status stepwell_follower_next(stepwell_follower* follower,
                                       stepwell_checkpoint** checkpoint) {
  return give_handle(checkpoint, [&] {
    std::optional<Checkpoint> next = required(follower, "the follower")->follower.next();
    return next ? new stepwell_checkpoint(std::move(*next)) : nullptr;
  });
}

void stepwell_checkpoint_destroy(stepwell_checkpoint* checkpoint) { delete checkpoint; }

stepwell_status stepwell_checkpoint_describe(const stepwell_checkpoint* checkpoint,
                                             stepwell_checkpoint_info* info) {
  return catching([&] { required(checkpoint, "the checkpoint")->description.write_to(info); });
}

stepwell_status stepwell_checkpoint_metadata(const stepwell_checkpoint* checkpoint,
                                             const char* name, const char** value) {
  return catching([&] {
    const Settings& all = required(checkpoint, "the checkpoint")->metadata;
    const auto found = all.find(required(name, "the name"));
    *required(value, "the place for the value") =
        found != all.end() ? found->second.c_str() : nullptr;
  });
}

size_t stepwell_checkpoint_tensor_count(const stepwell_checkpoint* checkpoint) {
  return checkpoint != nullptr ? checkpoint->tensors.size() : 0;
}

stepwell_status stepwell_checkpoint_tensor(const stepwell_checkpoint* checkpoint, size_t index,
                                           stepwell_tensor* tensor) {
  return catching([&] {
    const TensorInfo& stored =
        item_at(required(checkpoint, "the checkpoint")->tensors, index, "tensor");
    write_sized({.name = stored.name.c_str(),
                 // A literal, so it ends with a zero.
                 // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage)
                 .dtype = dtype_name(stored.dtype).data(),
                 .dims = stored.shape.size(),
                 .shape = stored.shape.data(),
                 .aliases = checkpoint->aliases[index].data(),
                 .rank = stored.rank ? &*stored.rank : nullptr,
                 .is_state = stored.section == Section::kState ? 1 : 0},
                tensor, "stepwell_tensor");
  });
}

stepwell_status stepwell_checkpoint_read(const stepwell_checkpoint* checkpoint,
                                         const stepwell_tensor* tensors, size_t count,
                                         void* stream) {
  return catching([&] {
    required(checkpoint, "the checkpoint")->checkpoint.read(to_targets(tensors, count), stream);
  });
}

stepwell_status stepwell_checkpoint_local_folder(stepwell_checkpoint* checkpoint, int with_state,
                                                 const char** folder) {
  return catching([&] {
    required(folder, "the place for the folder");
    std::string path =
        required(checkpoint, "the checkpoint")->checkpoint.local_folder(with_state != 0);
    *folder = checkpoint->folders.insert(std::move(path)).first->c_str();
  });
}

stepwell_status stepwell_checkpoint_export(const stepwell_checkpoint* checkpoint,
                                           const char* folder, int overwrite) {
  return catching([&] {
    required(checkpoint, "the checkpoint")
        ->checkpoint.export_to(required(folder, "the folder"), overwrite != 0);
  });
}

stepwell_status stepwell_checkpoint_export_sharded(const stepwell_checkpoint* checkpoint,
                                                   const char* folder, int overwrite,
                                                   uint64_t max_shard_size) {
  return catching([&] {
    required(checkpoint, "the checkpoint")
        ->checkpoint.export_to(required(folder, "the folder"), overwrite != 0, max_shard_size);
  });
}

stepwell_status stepwell_checkpoint_report(stepwell_checkpoint* checkpoint,
                                           const stepwell_metric* score) {
  return catching(
      [&] { required(checkpoint, "the checkpoint")->checkpoint.report(to_metrics(score)); });
}
