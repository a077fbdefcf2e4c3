#include "tests/gpu/stand_in/machine.h"

#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace stand_in {
namespace {

thread_local int chosen_gpu = -1;

}  // namespace

void misuse(const std::string& what) {
  std::fprintf(stderr, "stand-in: misuse: %s\n", what.c_str());
  std::abort();
}

long long setting(const char* variable, long long fallback) {
  const char* const text = std::getenv(variable);
  return text != nullptr ? std::stoll(text) : fallback;
}

int current_gpu() {
  if (chosen_gpu < 0) misuse("this thread has no current context");
  return chosen_gpu;
}

void set_current_gpu(int gpu) { chosen_gpu = gpu; }

bool Stream::run(const bool& reached) {
  for (; !reached && !work.empty(); work.pop_front()) {
    if (!work.front()()) return false;
  }
  return true;
}

Machine::Machine() {
  const auto gpus = static_cast<int>(setting("STAND_IN_GPUS", 4));
  if (const char* const list = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream numbers(list);
    for (int gpu = 0; numbers >> gpu && gpu >= 0 && gpu < gpus; numbers.ignore()) {
      visible.push_back(gpu);
    }
  } else {
    for (int gpu = 0; gpu < gpus; ++gpu) visible.push_back(gpu);
  }
  const long long rank = setting("OMPI_COMM_WORLD_RANK", 0);
  const char* const wanted = std::getenv("STAND_IN_FAIL");
  if (wanted == nullptr || setting("STAND_IN_FAIL_RANK", rank) != rank) return;
  std::istringstream text(wanted);
  for (std::string what; std::getline(text, what, ':');) {
    text >> failures[what].call;
    if (text.get() == ':') (text >> failures[what].result).ignore();
  }
}

void Machine::fail(const char* what, int nth) {
  const std::lock_guard lock(mutex);
  failures = {{what, {counts[what] + nth}}};
}

void Machine::stall_other_threads(bool stall) {
  const std::lock_guard lock(mutex);
  only_thread = stall ? std::optional(std::this_thread::get_id()) : std::nullopt;
}

void Machine::leave_free(long long bytes) {
  const std::lock_guard lock(mutex);
  for (auto& [gpu, context] : contexts) {
    context.capacity = bytes < 0 ? std::nullopt : std::optional(bytes_in_use(gpu) + bytes);
  }
}

void Machine::capture(void* stream) {
  const std::lock_guard lock(mutex);
  capturing = stream;
}

void Machine::reset(int gpu) {
  const std::lock_guard lock(mutex);
  contexts.at(gpu).id = 0;
}

long long Machine::bytes_to_copy() {
  const std::lock_guard lock(mutex);
  return queued_bytes;
}

std::size_t Machine::bytes_in_use(int gpu) const {
  std::size_t used = 0;
  for (const auto& [address, one] : allocations) used += one.gpu == gpu ? one.size : 0;
  return used;
}

int Machine::live_objects() {
  const std::lock_guard lock(mutex);
  return static_cast<int>(allocations.size() + pinned.size() + streams.size()) + other_objects;
}

int Machine::calls(const char* name) {
  const std::lock_guard lock(mutex);
  return counts[name];
}

bool Machine::fails(const std::string& what) {
  const int call = ++counts[what];
  return failures.contains(what) && failures.at(what).call == call;
}

std::shared_ptr<Stream> Machine::stream(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    const auto thread =
        handle == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id();
    std::shared_ptr<Stream>& found = default_streams[{current_gpu(), thread}];
    if (!found) found = every_stream.emplace_back(std::make_shared<Stream>(Stream{current_gpu()}));
    return found;
  }
  const auto found = streams.find(handle);
  if (found == streams.end()) misuse("a stream that does not exist");
  if (found->second->gpu != current_gpu()) misuse("a stream of another GPU");
  return found->second;
}

const std::pair<std::byte* const, Allocation>* Machine::find(const void* address) const {
  auto* const byte = static_cast<std::byte*>(const_cast<void*>(address));
  auto found = allocations.upper_bound(byte);
  if (found == allocations.begin()) return nullptr;
  --found;
  return byte < found->first + found->second.size ? &*found : nullptr;
}

std::byte* Machine::resolve_bytes(const void* address, std::size_t size) const {
  const auto* const found = find(address);
  if (found == nullptr) misuse("an address that is on no GPU");
  const auto& [begin, allocation] = *found;
  const auto offset = static_cast<std::size_t>(static_cast<const std::byte*>(address) - begin);
  if (size > allocation.size - offset) misuse("a range past the end of its allocation");
  if (allocation.gpu != current_gpu()) misuse("memory of another GPU");
  return allocation.backing + offset;
}

void Machine::drain(std::unique_lock<std::mutex>& lock) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (true) {
    bool idle = true;
    for (const auto& one : every_stream) idle = (one->gpu != current_gpu() || one->run()) && idle;
    if (idle) break;
    if (std::chrono::steady_clock::now() > end) misuse("freeing memory would wait for ever");
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
  std::erase_if(every_stream,
                [](const auto& one) { return one.use_count() == 1 && one->work.empty(); });
}

Machine& machine() {
  static auto* const the_machine = new Machine;
  return *the_machine;
}

}  // namespace stand_in

extern "C" stand_in::Controls* stand_in_controls() { return &stand_in::machine(); }
