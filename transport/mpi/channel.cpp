#include "transport/mpi/channel.h"

#include <algorithm>
#include <ctime>
#include <thread>

#include "base/bytes.h"
#include "base/error.h"
#include "base/patience.h"

namespace stepwell {
namespace {

// MPI counts in ints. Messages other than gradients are far smaller than this.
constexpr std::size_t kMaxMessage = kGiB;

// MPI moves data only while it is being called, and does not say when it has. A call that takes
// this much processor time probably did, so sleeping next would slow a transfer down.
constexpr Duration kBusyCall = std::chrono::microseconds(10);
constexpr int kIdleCallsBeforeSleep = 4;

Duration processor_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

constexpr std::size_t kSizeDigits = 20;

std::string size_text(std::size_t size) { return fmt::format("{:0{}}", size, kSizeDigits); }

// All ranks see the same sizes, so all of them throw.
void check_size(std::size_t size) {
  if (size <= kMaxMessage) return;
  throw invalid("a message of {} between ranks is over the limit of {}", format_bytes(size),
                format_bytes(kMaxMessage));
}

}  // namespace

MpiChannel::MpiChannel(MpiLibrary& library) : library_(library) {
  library_.call("count the ranks", [this](const MpiApi& api) {
    comm_ = api.world();
    return api.rank_and_size(comm_, &rank_, &size_);
  });
}

MpiChannel::~MpiChannel() {
  // A later communicator could take the place of a freed one, and receive its stray messages.
  if (owned_ && pending_.empty()) library_.free(comm_);
}

void MpiChannel::check_in_step() const {
  if (!given_up_) return;
  throw Error(ErrorCode::kRankFailed,
              "an earlier wait for the other ranks was given up, so they are out of step; start "
              "the job again");
}

bool MpiChannel::is_done(Request& request) {
  int done = 0;
  library_.call(request.what, [&](const MpiApi& api) { return api.test(&request.handle, &done); });
  return done != 0;
}

bool MpiChannel::progress() {
  const std::size_t before = finished();
  call("send gradients", [](const MpiApi& api, MpiHandle comm) { return api.progress(comm); });
  // One call takes in one message at most.
  for (int idle = 0; !pending_.empty() && idle < kIdleCallsBeforeSleep;) {
    idle = is_done(pending_.front()) ? 0 : idle + 1;
    if (idle == 0) pending_.pop_front();
  }
  return finished() > before;
}

void MpiChannel::wait_for(Request& request, const Poll& poll) {
  const auto test = [&] { return is_done(request); };
  if (test()) return;
  const Patience patience(crowded_);
  while (!test()) {
    if (poll) poll();
    const Duration nap = patience.pause();
    if (nap == Duration::zero()) continue;
    const Duration before = processor_time();
    for (int i = 0; i < kIdleCallsBeforeSleep; ++i) {
      if (test()) return;
    }
    if (processor_time() - before < kIdleCallsBeforeSleep * kBusyCall) {
      std::this_thread::sleep_for(nap);
    }
  }
}

void MpiChannel::wait(const Poll& poll) {
  check_in_step();
  given_up_ = true;
  for (; !pending_.empty(); pending_.pop_front()) wait_for(pending_.front(), poll);
  given_up_ = false;
}

void MpiChannel::abandon(std::shared_ptr<void> memory) noexcept {
  if (pending_.empty()) return;
  given_up_ = true;
  library_.keep_for_good(std::move(memory));
}

void MpiChannel::wait_holding(std::shared_ptr<void> memory, const Poll& poll) {
  try {
    wait(poll);
  } catch (...) {
    abandon(std::move(memory));
    throw;
  }
}

std::shared_ptr<MpiChannel> MpiChannel::duplicate(const Poll& poll) {
  auto copy = std::make_shared<MpiChannel>(library_);
  start("make a communicator", [&](const MpiApi& api, MpiHandle comm, MpiHandle* request) {
    return api.duplicate(comm, &copy->comm_, request);
  });
  wait_holding(copy, poll);
  copy->owned_ = true;
  copy->crowded_ = crowded_;
  copy->call("set an error handler",
             [](const MpiApi& api, MpiHandle comm) { return api.return_errors(comm); });
  return copy;
}

std::string MpiChannel::broadcast_bytes(std::string bytes, const Poll& poll) {
  const auto buffer = std::make_shared<std::string>(std::move(bytes));
  start("broadcast", [&](const MpiApi& api, MpiHandle comm, MpiHandle* request) {
    return api.broadcast(comm, buffer->data(), static_cast<int>(buffer->size()), request);
  });
  wait_holding(buffer, poll);
  return std::move(*buffer);
}

void MpiChannel::broadcast(std::string& message, const Poll& poll) {
  const std::size_t size = std::stoull(broadcast_bytes(size_text(message.size()), poll));
  check_size(size);
  message = broadcast_bytes(rank_ == 0 ? message : std::string(size, '\0'), poll);
}

std::string MpiChannel::gather_padded(const std::string& bytes, std::size_t size_each,
                                      const Poll& poll) {
  const auto buffer = std::make_shared<std::string>(size_each * size_, '\0');
  buffer->replace(size_each * rank_, bytes.size(), bytes);
  start("gather", [&](const MpiApi& api, MpiHandle comm, MpiHandle* request) {
    return api.all_gather(comm, buffer->data(), static_cast<int>(size_each), request);
  });
  wait_holding(buffer, poll);
  return std::move(*buffer);
}

std::vector<std::string> MpiChannel::all_gather(const std::string& message, const Poll& poll) {
  const std::string size_texts = gather_padded(size_text(message.size()), kSizeDigits, poll);
  std::vector<std::size_t> sizes(size_);
  for (int rank = 0; rank < size_; ++rank) {
    sizes[rank] = std::stoull(size_texts.substr(kSizeDigits * rank, kSizeDigits));
  }
  std::vector<std::string> messages(size_);
  const std::size_t longest = std::ranges::max(sizes);
  if (longest == 0) return messages;
  check_size(longest * size_);
  const std::string all = gather_padded(message, longest, poll);
  for (int rank = 0; rank < size_; ++rank) messages[rank] = all.substr(longest * rank, sizes[rank]);
  return messages;
}

}  // namespace stepwell
