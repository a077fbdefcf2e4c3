#include <stepwell/reader.h>
#include <stepwell/trials.h>

#include "python/binding/calls.h"
#include "python/binding/values.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "worker/startup/load_state.h"

namespace stepwell::python {
namespace {

using CheckpointHandle = Handle<Checkpoint>;
using ReaderHandle = Handle<RunReader>;
using FollowerHandle = Handle<Follower>;

CheckpointHandle handle_of(Checkpoint checkpoint) {
  return {std::move(checkpoint),
          "this checkpoint has been released; use it inside its own turn of the follow loop, or "
          "open it again with stepwell.open(run).checkpoint(id)"};
}

ReaderOptions reader_options(const std::string& name) {
  return {.name = name, .interrupted = Call::interrupted};
}

// Without the weights, which a local folder would bring too.
Settings side_files_of(const CheckpointInfo& info) {
  const Env env = Env::system();
  const std::string run = info.path.substr(0, info.path.rfind("/steps/") + 1);
  CheckpointReader reader(open_store(run, env), env, CheckpointId::parse(info.id).value(), "");
  Settings contents;
  for (std::size_t index = 0; index < reader.manifest().files.size(); ++index) {
    const FileEntry& file = reader.manifest().files[index];
    if (file.role != FileEntry::Role::kSide) continue;
    const std::unique_ptr<ByteSource> source = reader.open_file(index);
    std::string& content = contents[std::string(file.path_in_folder())];
    content.resize(source->size());
    source->read_at(0, std::as_writable_bytes(std::span(content)));
  }
  return contents;
}

void bind_checkpoint(nb::module_& module) {
  using Self = const CheckpointHandle&;
  nb::class_<CheckpointHandle>(module, "Checkpoint")
      .def("close", &CheckpointHandle::close)
      .def("info", [](Self self) { return to_python(self.get()->info()); })
      .def("tensors", [](Self self) { return to_python(self.get()->tensors()); })
      .def("metadata", [](Self self) { return self.get()->metadata(); })
      .def("side_files",
           [](Self self) {
             nb::dict files;
             for (const auto& [name, content] : self.call(
                      [](Checkpoint& checkpoint) { return side_files_of(checkpoint.info()); })) {
               files[name.c_str()] = bytes_of(content);
             }
             return files;
           })
      .def("read",
           [](Self self, const nb::list& rows, int rank, std::uintptr_t stream) {
             const std::vector<TensorTarget> targets = targets_of(rows, rank);
             self.call(
                 [&](Checkpoint& checkpoint) { checkpoint.read(targets, pointer_to(stream)); });
           })
      .def("local_folder",
           [](Self self, bool state) {
             return bytes_of(self.call(
                 [&](Checkpoint& checkpoint) { return checkpoint.local_folder(state).string(); }));
           })
      .def(
          "export",
          [](Self self, const nb::bytes& folder, bool overwrite,
             std::optional<std::uint64_t> max_shard_size) {
            const std::string path = text_of(folder);
            self.call([&](Checkpoint& checkpoint) {
              checkpoint.export_to(path, overwrite, max_shard_size);
            });
          },
          nb::arg(), nb::arg(), nb::arg().none())
      .def("report", [](Self self, const Metrics& score) {
        self.call([&](Checkpoint& checkpoint) { checkpoint.report(score); });
      });
}

void bind_reader(nb::module_& module) {
  nb::class_<ReaderHandle>(module, "Reader")
      .def("__init__",
           [](ReaderHandle* self, const nb::bytes& location, const std::string& name) {
             const std::string where = text_of(location);
             new (self) ReaderHandle(
                 Call::run([&] { return RunReader(where, reader_options(name)); }), "");
           })
      .def("list",
           [](const ReaderHandle& self) {
             nb::list all;
             for (const auto& info : self.call([](RunReader& reader) { return reader.list(); })) {
               all.append(to_python(info));
             }
             return all;
           })
      .def("open", [](const ReaderHandle& self, const std::string& which) {
        return handle_of(self.call([&](RunReader& reader) { return reader.open(which); }));
      });
}

void bind_follower(nb::module_& module) {
  nb::class_<FollowerHandle>(module, "Follower")
      .def("__init__",
           [](FollowerHandle* self, const nb::bytes& location, const std::string& name,
              bool latest_only, bool forever, std::int64_t timeout) {
             const std::string where = text_of(location);
             FollowOptions options{reader_options(name), latest_only, forever};
             if (timeout >= 0) options.timeout = Duration(timeout);
             new (self) FollowerHandle(Call::run([&] { return Follower(where, options); }),
                                       "the follower is closed",
                                       "this process was forked inside the loop of "
                                       "stepwell.follow, which only its parent can go on with");
           })
      .def("close", &FollowerHandle::close)
      .def("next", [](const FollowerHandle& self) {
        auto next = self.call([](Follower& follower) { return follower.next(); });
        return next ? nb::cast(handle_of(std::move(*next))) : nb::none();
      });
}

nb::list top_trials(const nb::bytes& root, std::size_t top, const std::string& metric,
                    std::optional<bool> least, const std::string& evaluator) {
  const std::string where = text_of(root);
  RankOptions options{.metric = metric, .evaluator = evaluator, .interrupted = Call::interrupted};
  if (least) options.mode = *least ? Best::Mode::kMin : Best::Mode::kMax;
  const Ranking ranking = Call::run([&] { return best_trials(where, top, options); });
  nb::list found;
  for (const Trial& trial : ranking.trials) {
    if (!trial.score || found.size() == top) break;
    nb::dict fields;
    fields["run"] = bytes_of(trial.run);
    fields["checkpoint"] = trial.checkpoint ? nb::object(to_python(*trial.checkpoint)) : nb::none();
    fields["metrics"] = trial.metrics;
    fields["params"] = trial.params;
    found.append(fields);
  }
  return found;
}

// `stored` has each row's TensorInfo, or None.
nb::tuple fit_rows(const nb::list& rows, const nb::list& stored,
                   const std::vector<std::string>& expected, const std::vector<std::string>& more) {
  Fit fit;
  nb::list taken;
  for (std::size_t index = 0; index < rows.size(); ++index) {
    const nb::object row = rows[index];
    const nb::object info = stored[index];
    const TensorView view = view_of(row);
    const auto part = track_options_of(row).part;
    TensorSpec there;
    if (!info.is_none()) {
      there = {nb::cast<std::string>(info[0]), dtype_of(info[1]), nb::cast<Shape>(info[2])};
    }
    const TensorSpec here{nb::cast<std::string>(row[0]), view.dtype,
                          part ? part->global_shape : view.shape};
    if (fit.takes(here, info.is_none() ? nullptr : &there)) taken.append(row);
  }
  for (const std::string& name : expected) fit.expect(name);
  std::ranges::copy(more, std::back_inserter(fit.differences));
  return nb::make_tuple(taken, fit.listed());
}

}  // namespace

void bind_reading(nb::module_& module) {
  module.def("fit", &fit_rows);
  module.def("source_rank", [](std::string_view name, int rule, int rank, int ranks, int saved) {
    return source_rank(name, static_cast<OnResize>(rule), rank, ranks, saved);
  });
  module.def("top_trials", &top_trials, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg());
  bind_checkpoint(module);
  bind_reader(module);
  bind_follower(module);
}

}  // namespace stepwell::python
