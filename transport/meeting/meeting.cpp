#include "transport/meeting/meeting.h"

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

#include "base/env.h"
#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/text.h"
#include "base/wire.h"
#include "transport/control/proof.h"
#include "transport/tcp_links.h"

namespace stepwell {

struct MeetingArrival {
  std::string version;
  int rank = 0;
  int size = 0;
  std::string host;
  std::string address;  // of its switchboard
};
STEPWELL_WIRE_FIELDS(MeetingArrival, it.version, it.rank, it.size, it.host, it.address)

struct MeetingAnswer {
  std::optional<int> error;  // an ErrorCode
  std::string text;          // its message, or else the address of the rank to call first
};
STEPWELL_WIRE_FIELDS(MeetingAnswer, it.error, it.text)

namespace {

using namespace std::chrono_literals;

constexpr Duration kSlice = 20ms;
constexpr Duration kPostAgain = 3s;
constexpr Duration kWarnAfter = 15s;  // on ranks 0 and 1
constexpr Duration kAllWarnAfter = 1min;
// Once the ranks have met, all are in this code, and none is still loading.
constexpr Duration kLinkPatience = 1min;

Duration time_since(Instant start) { return std::chrono::steady_clock::now() - start; }

// Who sends a broadcast on to `rank`.
int parent_of(int rank) { return rank - static_cast<int>(std::bit_floor(unsigned(rank))); }

Listener::Scope scope_of(const Meeting& meeting) {
  return meeting.one_host ? Listener::Scope::kLoopback : Listener::Scope::kAllInterfaces;
}

// Rank 0's part.
class MeetingHost {
 public:
  MeetingHost(const Meeting& meeting, std::string own_address)
      : meeting_(meeting), addresses_(meeting.size), guests_(meeting.size) {
    addresses_[0] = std::move(own_address);
    const std::string posted = meeting.point.post ? proof::new_secret() : kNoPostedSecret;
    // MASTER_ADDR need not be on the network that carries the job's traffic.
    const auto interfaces = meeting.point.post ? meeting.interfaces : "";
    listener_.emplace(loop_,
                      Listener::Options{scope_of(meeting), meeting.size, interfaces,
                                        meeting.point.port, posted + shared_secret()},
                      std::bind_front(&MeetingHost::admit, this));
    Invitation invitation = listener_->invitation();
    invitation.secret = posted;
    invitation_ = invitation.encode();
  }

  ~MeetingHost() { loop_.stop(); }
  MeetingHost(const MeetingHost&) = delete;
  MeetingHost& operator=(const MeetingHost&) = delete;

  // Returns every rank's address.
  std::vector<std::string> run() {
    try {
      await_all();
    } catch (...) {
      const Error error = current_error();
      const std::string why = fmt::format("rank 0 ({}) gave up: {}", host_name(), error.what());
      close([&](int) { return MeetingAnswer{static_cast<int>(ErrorCode::kRankFailed), why}; });
      throw;
    }
    close([&](int rank) { return MeetingAnswer{{}, addresses_[parent_of(rank)]}; });
    return addresses_;
  }

 private:
  void await_all() {
    const Instant start = std::chrono::steady_clock::now();
    Duration next_post{0};
    for (bool warned = false;;) {
      if (meeting_.point.post && time_since(start) >= next_post) {
        meeting_.point.post(invitation_);
        next_post = time_since(start) + kPostAgain;
      }
      if (meeting_.poll) meeting_.poll();
      std::unique_lock lock(mutex_);
      if (changed_.wait_for(lock, kSlice, [&] { return complete_; })) return;
      if (time_since(start) >= meeting_.timeout) {
        throw Error(ErrorCode::kRankFailed, absence("did not come within", meeting_.timeout));
      }
      if (time_since(start) >= kWarnAfter && !std::exchange(warned, true)) {
        Logger().warn("still waiting: {}", absence("did not come in the first", kWarnAfter));
      }
    }
  }

  [[nodiscard]] std::string absence(std::string_view what, Duration time) const {
    std::vector<int> missing;
    for (int rank = 1; rank < meeting_.size; ++rank) {
      if (!guests_[rank]) missing.push_back(rank);
    }
    return fmt::format("{} of {} {} {} to meet the others {}{}. {}", format_ranks(missing),
                       meeting_.size, what, format_duration(time), meeting_.point.place,
                       refusal_.empty() ? "" : " (" + refusal_ + ")", meeting_.point.advice);
  }

  // The port is free and the invitation gone before any rank goes on, and might meet again.
  template <typename Answer>
  void close(const Answer& answer) {
    listener_.reset();
    try {
      if (meeting_.point.post) meeting_.point.post("");
    } catch (const Error& error) {
      Logger().warn("the used invitation stays where it is, and admits nobody: {}", error.what());
    }
    loop_.stop();
    for (int rank = 1; rank < meeting_.size; ++rank) {
      if (guests_[rank]) guests_[rank]->send(wire::encode(answer(rank)));
    }
  }

  void refuse(Connection& caller, ErrorCode code, std::string why) {
    refusal_ = std::move(why);
    caller.send(wire::encode(MeetingAnswer{static_cast<int>(code), refusal_}));
  }

  void admit(const std::shared_ptr<Connection>& caller, const std::string& greeting) {
    const std::lock_guard lock(mutex_);
    if (complete_) return;
    const auto arrival = wire::decode<MeetingArrival>(greeting);
    if (!arrival || arrival->version != version()) {
      return refuse(*caller, ErrorCode::kMismatch,
                    fmt::format("rank 0 has stepwell {}, and a rank at {} has another; install one "
                                "version on every host",
                                version(), caller->peer_address()));
    }
    const int rank = arrival->rank;
    if (arrival->size != meeting_.size || rank < 1 || rank >= meeting_.size) {
      return refuse(*caller, ErrorCode::kMismatch,
                    fmt::format("a process on {} was started as rank {} of {}, but rank 0 as one "
                                "of {}; give all ranks one size, and each job its own MASTER_PORT",
                                arrival->host, rank, arrival->size, meeting_.size));
    }
    // The newer one counts: the other's host may have gone without a word.
    if (guests_[rank]) {
      refuse(*guests_[rank], ErrorCode::kMismatch,
             fmt::format("a second process, on {}, has come as rank {}; give each its own number",
                         arrival->host, rank));
    } else {
      ++present_;
    }
    guests_[rank] = caller;
    addresses_[rank] = arrival->address;
    caller->start([](const std::string& /*frame*/) {},
                  [this, rank](const std::string& /*reason*/) { leave(rank); });
    complete_ = present_ == meeting_.size;
    changed_.notify_all();
  }

  // Kubernetes may start it again.
  void leave(int rank) {
    const std::lock_guard lock(mutex_);
    if (complete_) return;
    guests_[rank].reset();
    --present_;
  }

  const Meeting& meeting_;
  EventLoop loop_;
  std::string invitation_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> addresses_;
  std::vector<std::shared_ptr<Connection>> guests_;
  int present_ = 1;
  bool complete_ = false;
  std::string refusal_;  // the last

  std::optional<Listener> listener_;
};

// Every other rank's part.
class MeetingGuest {
 public:
  MeetingGuest(const Meeting& meeting, std::string own_address)
      : meeting_(meeting),
        greeting_(wire::encode(MeetingArrival{std::string(version()), meeting.rank, meeting.size,
                                              host_name(), std::move(own_address)})) {}

  // Returns the address of its parent.
  std::string run() {
    while (time_since(start_) < meeting_.timeout) {
      look();
      if (invitation_.empty()) {
        std::this_thread::sleep_for(kSlice / 4);
      } else if (const std::optional<MeetingAnswer> answer = visit()) {
        if (answer->error) throw Error(static_cast<ErrorCode>(*answer->error), answer->text);
        return answer->text;
      }
    }
    throw Error(ErrorCode::kRankFailed, absence(meeting_.timeout));
  }

 private:
  [[nodiscard]] std::string absence(Duration time) const {
    return fmt::format("rank {} ({}) has not found rank 0 {} within {}{}. {}", meeting_.rank,
                       host_name(), meeting_.point.place, format_duration(time),
                       failure_.empty() ? "" : " (" + failure_ + ")", meeting_.point.advice);
  }

  // Ever less often, for the sake of a file server. Returns whether there is a new invitation.
  bool look() {
    if (meeting_.poll) meeting_.poll();
    const Duration waited = time_since(start_);
    const Duration quiet = meeting_.rank == 1 ? kWarnAfter : kAllWarnAfter;
    if (waited >= quiet && !std::exchange(warned_, true)) {
      Logger().warn("still waiting: {}", absence(quiet));
    }
    if (waited < next_look_) return false;
    next_look_ = waited + std::min<Duration>(waited / 8, 1s);
    std::string found = meeting_.point.read();
    if (found.empty() || found == invitation_) return false;
    invitation_ = std::move(found);
    return true;
  }

  // Nothing if that rank 0 is not there, or goes: it may be an earlier attempt's.
  std::optional<MeetingAnswer> visit() {
    struct Outdated : std::exception {};
    Invitation invitation = Invitation::decode(invitation_);
    invitation.secret += shared_secret();
    std::promise<std::optional<MeetingAnswer>> promise;
    std::future<std::optional<MeetingAnswer>> answer = promise.get_future();
    bool answered = false;
    EventLoop loop;  // whose end also ends a call that was given up
    std::shared_ptr<Connection> host;
    try {
      host = connect(loop, invitation, greeting_, meeting_.timeout - time_since(start_), [&] {
        if (look()) throw Outdated();
      });
    } catch (const Outdated&) {
      return std::nullopt;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kTimeout) throw;
      failure_ =
          std::string(error.what()).substr(0, std::string_view(error.what()).find("; check"));
      return std::nullopt;
    }
    const auto tell = [&](std::optional<MeetingAnswer> news) {
      if (!std::exchange(answered, true)) promise.set_value(std::move(news));
    };
    host->start([tell](const std::string& frame) { tell(wire::decode<MeetingAnswer>(frame)); },
                [tell](const std::string& /*reason*/) { tell(std::nullopt); });
    // Rank 0's own time runs out before this, and it knows who is missing.
    const Instant arrived = std::chrono::steady_clock::now();
    while (answer.wait_for(kSlice) != std::future_status::ready) {
      if (meeting_.poll) meeting_.poll();
      if (time_since(arrived) - kWarnAfter > meeting_.timeout) {
        failure_ = "it answered, and then fell silent";
        return std::nullopt;
      }
    }
    failure_ = "it was there, and has gone";
    std::optional<MeetingAnswer> result = answer.get();
    if (!result) std::this_thread::sleep_for(kSlice);
    return result;
  }

  const Meeting& meeting_;
  const std::string greeting_;
  const Instant start_ = std::chrono::steady_clock::now();
  Duration next_look_{0};
  std::string invitation_;
  std::string failure_;
  bool warned_ = false;
};

struct OwnSwitchboard {
  explicit OwnSwitchboard(const Meeting& meeting)
      : board(loop, {scope_of(meeting), meeting.size, meeting.interfaces}) {}

  EventLoop loop;
  Switchboard board;
};

}  // namespace

std::string shared_secret() {
  // Whoever sees a caller's first words can try guesses at leisure.
  constexpr std::size_t kShortest = 16;
  const std::optional<std::string> given = environment_variable("STEPWELL_SECRET");
  if (!given) return {};
  if (trimmed(*given).size() >= kShortest) return std::string(trimmed(*given));
  throw invalid("STEPWELL_SECRET needs at least {} characters; make it with `openssl rand -hex 32`",
                kShortest);
}

Met meet_ranks(const Meeting& meeting) {
  (void)shared_secret();
  auto own = std::make_unique<OwnSwitchboard>(meeting);
  Switchboard::Ranks ranks{.rank = meeting.rank,
                           .addresses = std::vector<std::string>(meeting.size),
                           .connect_timeout = kLinkPatience,
                           .separate_duplicates = true};
  std::string table;
  if (meeting.rank == 0) {
    table = wire::encode(MeetingHost(meeting, own->board.address()).run());
  } else {
    ranks.addresses[parent_of(meeting.rank)] = MeetingGuest(meeting, own->board.address()).run();
  }

  std::shared_ptr<Links> links = own->board.open(ranks);
  const Poll in_time = [&, start = std::chrono::steady_clock::now()] {
    if (meeting.poll) meeting.poll();
    if (time_since(start) < 2 * kLinkPatience) return;
    throw make_error(
        ErrorCode::kRankFailed,
        "rank {} ({}) has met the others, but not heard from {} since. Every host must "
        "reach every other; name a network that joins them in STEPWELL_INTERFACE",
        meeting.rank, host_name(), format_ranks(links->awaited()));
  };
  // Down a tree: rank 0 alone would have to send the square of the ranks' number.
  links->broadcast(table, in_time);
  ranks.addresses = wire::decode<std::vector<std::string>>(table).value();
  ++ranks.generation;
  links = own->board.open(std::move(ranks));
  Met met{links, open_links(links, in_time)};
  // As with MPI, groups in static objects outlive any point at which it could be destroyed.
  static auto* const kept = new std::vector<std::unique_ptr<OwnSwitchboard>>;
  kept->push_back(std::move(own));
  return met;
}

}  // namespace stepwell
