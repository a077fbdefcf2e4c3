#include <nanobind/ndarray.h>
#include <stepwell/text.h>

#include <algorithm>

#include "python/binding/calls.h"
#include "python/binding/values.h"
#include "transport/communicator.h"
#include "transport/meeting/meeting.h"
#include "transport/meeting/start.h"
#include "transport/sum/tree_adder.h"
#include "worker/lane_access.h"

namespace stepwell::python {
namespace {

using RunHandle = Handle<Run>;

constexpr const char* kRunIsTheParents =
    "this process was forked from the one that owns the run, and cannot use it; send the values to "
    "that process, or make the stepwell.Run after the fork";

nb::list views_of(const std::vector<Group::Transfer>& transfers) {
  nb::list views;
  for (const Group::Transfer& transfer : transfers) {
    PyObject* const view = PyMemoryView_FromMemory(reinterpret_cast<char*>(transfer.bytes.data()),
                                                   std::ssize(transfer.bytes), PyBUF_WRITE);
    if (view == nullptr) throw nb::python_error();
    views.append(nb::make_tuple(transfer.peer, nb::steal(view)));
  }
  return views;
}

Group group_from_exchange(int rank, int size, nb::callable exchange) {
  const auto through_python = [function = share(std::move(exchange))](const auto& sends,
                                                                      const auto& receives) {
    Call::back([&] { call_python(*function, views_of(sends), views_of(receives)); });
  };
  return Call::run([&] { return Group::from_exchange(rank, size, through_python); });
}

void end_if_interrupted() {
  if (!Call::interrupted()) return;
  throw Error(ErrorCode::kFailed, "interrupted while waiting for the other ranks");
}

Group group_from_launcher(nb::handle timeout) {
  const Duration limit = duration_of(timeout);
  return Call::run([&] { return launched_group(limit, end_if_interrupted); });
}

// `interface` is empty for the usual choice.
Group group_from_store(int rank, int size, bool one_host, const std::string& interface,
                       const nb::callable& post, const nb::callable& read, nb::handle timeout) {
  const auto post_it = [&](const std::string& invitation) {
    Call::back([&] { call_python(post, bytes_of(invitation)); });
  };
  const auto read_it = [&] {
    std::string invitation;
    Call::back([&] { invitation = text_of(nb::cast<nb::bytes>(call_python(read))); });
    return invitation;
  };
  const Meeting meeting{
      rank,
      size,
      one_host,
      {post_it, read_it, "through the store of torch.distributed",
       "Every rank must make the stepwell.Run; never guard it with `if rank == 0`"},
      duration_of(timeout),
      end_if_interrupted,
      interface.empty() ? std::nullopt : std::optional(interface)};
  return Call::run([&] { return Group(meet_ranks(meeting).ranks); });
}

// As with a collective of the script's own, the run's master holds the deadlines.
bool holds_on_any_rank(const Group& group, bool holds) {
  return Call::run([&] {
    const std::vector<std::string> all = group.communicator().all_gather(holds ? "y" : "n", [&] {
      if (!Call::interrupted()) return;
      group.communicator().mark_broken();
      throw Error(ErrorCode::kFailed, "interrupted while waiting for the other ranks");
    });
    return std::ranges::count(all, "y") > 0;
  });
}

void bind_group(nb::module_& module) {
  nb::class_<Group>(module, "Group")
      .def_static("alone", &Group::alone)
      .def_static("from_launcher", &group_from_launcher)
      .def_static("from_store", &group_from_store)
      .def_static("from_exchange", &group_from_exchange)
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("local_rank", &Group::local_rank)
      .def_prop_ro("one_host", &Group::one_host)
      .def("any", &holds_on_any_rank)
      .def("broadcast", [](const Group& group, const std::string& message) {
        return Call::run([&] { return group.broadcast(message); });
      });
}

void track_rows(const RunHandle& handle, const nb::list& rows) {
  const std::shared_ptr<Run> run = handle.get();
  run->untrack_all();
  for (const nb::handle row : rows) {
    run->track(nb::cast<std::string>(row[0]), view_of(row), track_options_of(row));
  }
}

void set_callbacks(const RunHandle& handle, nb::callable before_save, nb::callable before_restore) {
  const std::shared_ptr<Run> run = handle.get();
  run->before_save(
      [function = share(std::move(before_save))] { Call::back([&] { call_python(*function); }); });
  run->before_restore([function = share(std::move(before_restore))](Restoring& restoring) {
    Call::back([&] {
      const nb::object read = nb::cpp_function([&restoring](const nb::list& rows, int rank) {
        const std::vector<TensorTarget> targets = targets_of(rows, rank);
        Call::run([&] { restoring.read(targets); });
      });
      const nb::object answer = call_python(*function, to_python(restoring.tensors),
                                            restoring.ranks, restoring.model_only, read);
      restoring.unwanted = nb::cast<std::vector<std::string>>(answer[0]);
      restoring.differences = nb::cast<std::vector<std::string>>(answer[1]);
    });
  });
}

void long_work(const RunHandle& handle, const std::string& what, nb::handle limit,
               const nb::callable& work) {
  handle.get()->long_work(what, duration_of(limit), [&] { call_python(work); });
}

nb::object next_lane(const RunHandle& handle) {
  const std::optional<Lane> lane = handle.call([](Run& run) { return run.next_lane(); });
  if (!lane) return nb::none();
  return nb::make_tuple(lane->index, reinterpret_cast<std::uintptr_t>(lane->data), lane->accumulate,
                        LaneAccess::sends_early(*handle.get()));
}

// The array outlives the run, as a parameter's `grad` does.
auto lend_sum(const RunHandle& handle, std::uintptr_t address, std::size_t count) {
  using Memory = std::shared_ptr<void>;
  const nb::capsule owner(new Memory(LaneAccess::memory(*handle.get())),
                          [](void* memory) noexcept { delete static_cast<Memory*>(memory); });
  return nb::ndarray<nb::numpy, float>(pointer_to(address), {count}, owner);
}

void spread(const RunHandle& handle, const nb::list& rows) {
  std::vector<InPlaceSum::Piece> pieces;
  for (const nb::handle row : rows) {
    auto* const bytes = static_cast<std::byte*>(pointer_to(nb::cast<std::uintptr_t>(row[2])));
    pieces.push_back({nb::cast<int>(row[0]),
                      nb::cast<std::size_t>(row[1]),
                      {bytes, nb::cast<std::size_t>(row[3])}});
  }
  handle.call([&](Run& run) { LaneAccess::spread(run, pieces); });
}

void write_lane_at(std::uintptr_t buffer, std::size_t count, std::uintptr_t values, double weight,
                   bool accumulate) {
  write_lane({static_cast<float*>(pointer_to(buffer)), count},
             static_cast<const float*>(pointer_to(values)), static_cast<float>(weight), accumulate);
}

nb::object fail(const RunHandle& handle, int code, const std::string& message) {
  const Error failure =
      handle.call([&](Run& run) { return run.fail({static_cast<ErrorCode>(code), message}); });
  return nb::make_tuple(static_cast<int>(failure.code()), bytes_of(failure.what()));
}

}  // namespace

void bind_running(nb::module_& module) {
  bind_group(module);
  module.def("write_lane", &write_lane_at);
  using Self = const RunHandle&;
  nb::class_<RunHandle>(module, "Run")
      .def("__init__",
           [](RunHandle* self, const Group& group, const nb::dict& options) {
             const RunOptions converted = run_options_of(options);
             new (self) RunHandle(Call::run([&] { return Run(group, converted); }),
                                  "the run is finished", kRunIsTheParents);
           })
      .def("close", &RunHandle::close)
      .def("track", &track_rows)
      .def("set_callbacks", &set_callbacks)
      .def("set_stream",
           [](Self self, std::uintptr_t stream) { self.get()->set_stream(pointer_to(stream)); })
      .def("set_metadata",
           [](Self self, const std::string& key, const std::string& value) {
             self.call([&](Run& run) { run.set_metadata(key, value); });
           })
      .def("metadata", [](Self self, const std::string& key) { return self.peek()->metadata(key); })
      .def("set_metric",
           [](Self self, const std::string& name, double value) {
             self.call([&](Run& run) { run.set_metric(name, value); });
           })
      .def("set_side_file",
           [](Self self, const std::string& name, const nb::bytes& content) {
             std::string bytes = text_of(content);
             self.call([&](Run& run) { run.set_side_file(name, std::move(bytes)); });
           })
      .def("log", [](Self self, const Metrics& values,
                     std::int64_t step) { self.get()->log(values, step); })
      .def("start", [](Self self) { return self.call([](Run& run) { return run.start(); }); })
      .def("step", [](Self self) { return self.peek()->step(); })
      .def("keep_going", [](Self self) { return self.get()->keep_going(); })
      .def("published_step", [](Self self) { return self.get()->published_step(); })
      .def("next_lane", &next_lane)
      .def("gradient_ready",
           [](Self self, std::size_t from) {
             self.call([&](Run& run) { run.gradient_ready(from); });
           })
      .def("lend_sum", &lend_sum)
      .def("spread", &spread)
      .def("reduce",
           [](Self self) {
             return self.call(
                 [](Run& run) { return reinterpret_cast<std::uintptr_t>(run.reduce().data()); });
           })
      .def("before_update", [](Self self) { self.call([](Run& run) { run.before_update(); }); })
      .def("end_step",
           [](Self self) {
             return self.call([](Run& run) {
               run.end_step();
               return run.keep_going();
             });
           })
      .def("save",
           [](Self self, std::int64_t step) { self.call([&](Run& run) { run.save(step); }); })
      .def("wait", [](Self self) { self.call([](Run& run) { run.wait(); }); })
      .def("end_batch", [](Self self) { self.call([](Run& run) { run.end_batch(); }); })
      .def("long_work", &long_work)
      .def("set_in_loop", [](Self self, bool inside) { self.get()->set_in_loop(inside); })
      .def("request_stop", [](Self self) { self.get()->request_stop(); })
      .def("finish",
           [](Self self, bool save) {
             return self.call([&](Run& run) { return run.finish(save) == Outcome::kStopped; });
           })
      .def("fail", &fail);
}

}  // namespace stepwell::python
