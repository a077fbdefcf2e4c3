#include "worker/inspection/flight_recorder.h"

#include <dlfcn.h>

#include "base/json.h"
#include "base/text.h"
#include "worker/inspection/training_thread.h"

namespace stepwell {
namespace {

using Counter = to_master::Inspection::Counter;

Json parse_dump(const std::string& dump) {
  return parse_json(dump, ErrorCode::kFailed, "PyTorch's flight recorder");
}

// "all_reduce of Float [3]". Other collectives may rightly differ in size between ranks.
std::string operation_of(const Json& entry) {
  std::string name = entry.at("profiling_name");
  name.erase(0, name.find(':') + 1);
  if (name != "all_reduce" || entry.at("input_sizes").empty()) return name;
  return name + " of " + entry.at("input_dtypes").at(0).get<std::string>() + " " +
         format_shape(entry.at("input_sizes").at(0).get<Shape>());
}

}  // namespace

FlightRecorder::FlightRecorder(Backend backend) {
  const bool nccl = backend == Backend::kNccl;
  const std::string path = loaded_library(nccl ? "libtorch_cuda.so" : "libtorch_cpu.so");
  void* const library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return;
  // The names hold the types, so a PyTorch that changes those has no such function.
  dump_ = reinterpret_cast<decltype(dump_)>(
      dlsym(library, nccl ? "_ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb"
                          : "_ZN4c10d18dump_fr_trace_jsonB5cxx11Ebb"));
}

std::vector<Counter> FlightRecorder::counters(std::int64_t unix_ms) const {
  return dump_ == nullptr ? std::vector<Counter>() : read_counters(dump_(true, false), unix_ms);
}

std::optional<bool> FlightRecorder::busy() const {
  std::optional<bool> busy;
  if (dump_ == nullptr) return busy;
  const Json dump = parse_dump(dump_(false, true));
  for (const Json& group : dump.at("pg_status")) {
    busy = busy.value_or(false) ||
           group.at("last_enqueued_collective") != group.at("last_completed_collective");
  }
  return busy;
}

std::vector<Counter> read_counters(const std::string& dump, std::int64_t unix_ms) {
  using std::chrono::milliseconds;
  std::map<std::string, Counter> groups;
  for (const Json& entry : parse_dump(dump).value("entries", Json::array())) {
    // Sends and receives are counted apart, and only between their two ranks.
    const bool pair = entry.at("is_p2p");
    const std::string name = entry.at("process_group").at(0);
    Counter& counter = groups[pair ? name + " (sends)" : name];
    const std::int64_t number = pair ? 0 : entry.at("collective_seq_id").get<std::int64_t>();
    counter.begun = std::max(counter.begun, number);
    if (counter.pending) continue;
    counter.timeout = milliseconds(entry.at("timeout_ms").get<std::int64_t>());
    if (entry.at("retired").get<bool>() || entry.at("state") == "completed") continue;
    counter.pending = number;
    counter.operation = operation_of(entry);
    const Duration began(entry.at("time_created_ns").get<std::int64_t>());
    counter.age = std::max(milliseconds(unix_ms) - began, Duration::zero());
  }
  std::vector<Counter> counters;
  for (auto& [name, counter] : groups) {
    counter.group = name;
    counters.push_back(std::move(counter));
  }
  // The oldest unfinished collective is the one that holds the rank up.
  std::ranges::stable_sort(counters, std::greater(), &Counter::age);
  return counters;
}

}  // namespace stepwell
