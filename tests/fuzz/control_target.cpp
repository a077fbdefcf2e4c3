// An input is a stream of frames. The first byte of each says who sent it, and how much later.
#include "base/error.h"
#include "coordinator/master.h"
#include "tests/fuzz/targets.h"
#include "transport/control/frame_decoder.h"
#include "worker/control/greeting.h"

namespace stepwell::fuzz {
namespace {

using namespace std::chrono_literals;

constexpr int kRanks = 2;
constexpr std::size_t kLongestFrame = 4096;

class Job {
 public:
  Job() {
    for (int rank = 0; rank < kRanks; ++rank) master_.joined(rank, "host", now_);
    master_.begin_training({{0, 1}, 0}, now_);
  }

  // False for a frame that is no message.
  bool receive(std::string_view frame) {
    if (frame.empty()) return false;
    const auto first = static_cast<unsigned char>(frame.front());
    frame.remove_prefix(1);
    now_ += (first / kRanks) * 100ms;
    const std::optional<ToMaster> up = decode_to_master(frame);
    if (up) {
      // A map's keys may come in any order.
      STEPWELL_CHECK(encode(*up) == frame || std::holds_alternative<to_master::ShardsWritten>(*up));
      master_.receive(first % kRanks, *up, now_);
    }
    const std::optional<ToRank> down = decode_to_rank(frame);
    if (down) STEPWELL_CHECK(encode(*down) == frame);
    master_.tick(now_);
    (void)master_.save_status();
    for (const Action& next : master_.take_actions()) perform(next);
    return wire::decode<Greeting>(frame) || up || down;
  }

 private:
  void perform(const Action& next) {
    if (const auto* abandon = std::get_if<action::Abandon>(&next)) {
      master_.abandoned(abandon->number, std::nullopt, now_);
    } else if (const auto* send = std::get_if<action::Send>(&next)) {
      STEPWELL_CHECK(send->rank >= 0 && send->rank < kRanks);
      STEPWELL_CHECK(decode_to_rank(encode(send->message)).has_value());
    } else if (const auto* fail = std::get_if<action::Fail>(&next)) {
      (void)master_.members().roster().hosts_of(fail->problem.culprits);
    }
  }

  Instant now_;
  Master master_{{.ranks = kRanks,
                  .timeouts = {.rank = 20s, .save = 15s, .writer = 5s},
                  .checkpoint = {.every_time = 10s, .max_failures = 2},
                  .lanes_to_balance = 8,
                  .time_limit = 1h},
                 now_};
};

std::string frame_of(int first, const std::string& message) {
  return frame_header(message.size() + 1) + static_cast<char>(first) + message;
}

std::string from_all(const ToMaster& message) {
  return frame_of(2, encode(message)) + frame_of(3, encode(message));
}

}  // namespace

bool try_control(std::string_view input) {
  Job job;
  FrameDecoder decoder(kLongestFrame);
  bool all_messages = true;
  // Bytes arrive in pieces of any size.
  for (std::size_t size = 1; !input.empty(); size = (size * 3 % 61) + 1) {
    std::string_view piece = input.substr(0, size);
    input.remove_prefix(piece.size());
    while (!piece.empty()) {
      std::optional<std::string> frame;
      if (!accepts([&] { frame = decoder.next(piece); })) return false;
      if (frame) all_messages = job.receive(*frame) && all_messages;
    }
  }
  return all_messages && !decoder.inside_frame();
}

Seeds control_seeds() {
  const CheckpointId id{5, "0123abcd", 1};
  const Problem problem{ErrorCode::kNoSpace, "the disk is full", {1}};
  const std::string written = from_all(to_master::SaveBegun{1, id}) +
                              from_all(to_master::ShardsWritten{1, "report", {{0, 7}}});
  std::string beats;
  for (std::int64_t step = 4; step <= 16; step += 4) {
    for (const int rank : {0, 1}) {
      const Progress progress{9, 9, step, Progress::Activity::kMeeting, "the sum", 1s};
      const Pace pace{step, 4 * step, (1 + 3 * rank) * step * 10ms, step * 1ms, 10ms};
      beats += frame_of(4 + rank, encode(to_master::Beat{progress, pace}));
    }
  }
  Seeds seeds{written + from_all(to_master::PublishResult{1, 0, 100}),
              written + from_all(to_master::PublishResult{1, 0, 0, problem}),
              from_all(to_master::SaveBegun{1, id}) +
                  frame_of(2, encode(to_master::ShardsWritten{1, "report", {{0, 7}}})) +
                  frame_of(3, encode(to_master::ShardsWritten{1, "report", {{0, 8}}})) +
                  from_all(to_master::ReplicaHashes{1, {"w"}, {7}}),
              beats + from_all(to_master::Promise{17}),
              from_all(to_master::StopRequest{"why"}) + from_all(to_master::Promise{3}),
              from_all(to_master::RoundPart{"part"}) + from_all(to_master::Failure{problem}),
              frame_of(0, wire::encode(Greeting{1, "0.1.0", 1, "host"}))};
  for (const ToRank& message : std::initializer_list<ToRank>{
           to_rank::Witnesses{{{"host", "127.0.0.1", 1}}}, to_rank::Elected{1, id, {"a", "b"}},
           to_rank::SaveVerdict{1, 0, problem}, to_rank::Decision{4, true, 2, {0, 3, 8}}}) {
    seeds.push_back(frame_of(0, encode(message)));
  }
  return seeds;
}

}  // namespace stepwell::fuzz
