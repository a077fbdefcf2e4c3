#include "coordinator/messages.h"

#include "coordinator/wire_types.h"

namespace stepwell {

constexpr Progress::Activity wire_last(Progress::Activity /*type*/) {
  return Progress::Activity::kWaiting;
}
constexpr Progress::Loop wire_last(Progress::Loop /*type*/) { return Progress::Loop::kFinished; }
STEPWELL_WIRE_FIELDS(Progress, it.changes, it.meetings, it.step, it.activity, it.what, it.limit,
                     it.loop)
STEPWELL_WIRE_FIELDS(Pace, it.steps, it.lanes, it.lane_time, it.sum_time, it.recent_step, it.waited,
                     it.watched, it.batches, it.recent_batch)

namespace to_master {
STEPWELL_WIRE_FIELDS(Beat, it.progress, it.pace)
STEPWELL_WIRE_FIELDS(RoundPart, it.payload)
STEPWELL_WIRE_FIELDS(SaveBegun, it.number, it.id)
STEPWELL_WIRE_FIELDS(ShardsWritten, it.number, it.report, it.replica_digests, it.problem, it.fatal)
STEPWELL_WIRE_FIELDS(ReplicaHashes, it.number, it.names, it.hashes)
STEPWELL_WIRE_FIELDS(PublishResult, it.number, it.writer, it.bytes, it.problem)
STEPWELL_WIRE_FIELDS(Promise, it.step)
STEPWELL_WIRE_FIELDS(StopRequest, it.reason)
STEPWELL_WIRE_FIELDS(Failure, it.problem)
STEPWELL_WIRE_FIELDS(Inspection::Counter, it.group, it.begun, it.timeout, it.pending, it.operation,
                     it.age)
STEPWELL_WIRE_FIELDS(Inspection, it.number, it.waits_in, it.counters, it.place, it.stack,
                     it.other_threads)
}  // namespace to_master

namespace to_rank {
STEPWELL_WIRE_FIELDS(Pulse, )
STEPWELL_WIRE_FIELDS(Witnesses::Witness, it.host, it.address, it.port)
STEPWELL_WIRE_FIELDS(Witnesses, it.witnesses)
STEPWELL_WIRE_FIELDS(RoundAnswer, it.payload)
STEPWELL_WIRE_FIELDS(Elected, it.number, it.id, it.reports)
STEPWELL_WIRE_FIELDS(ReplicaQuestion, it.number, it.group)
STEPWELL_WIRE_FIELDS(SaveVerdict, it.number, it.next_writer, it.problem)
STEPWELL_WIRE_FIELDS(Proposal, )
STEPWELL_WIRE_FIELDS(Decision, it.step, it.stop, it.save_number, it.split)
STEPWELL_WIRE_FIELDS(Failing, it.problem)
STEPWELL_WIRE_FIELDS(End, )
STEPWELL_WIRE_FIELDS(Inspect, it.number, it.stacks)
}  // namespace to_rank

std::string encode(const ToMaster& message) { return wire::encode(message); }
std::string encode(const ToRank& message) { return wire::encode(message); }

std::optional<ToMaster> decode_to_master(std::string_view frame) {
  auto message = wire::decode<ToMaster>(frame);
  const auto* hashes = message ? std::get_if<to_master::ReplicaHashes>(&*message) : nullptr;
  if (hashes != nullptr && hashes->names.size() != hashes->hashes.size()) return std::nullopt;
  const auto* beat = message ? std::get_if<to_master::Beat>(&*message) : nullptr;
  if (beat == nullptr) return message;
  // The master does arithmetic with these. The limit is 36 years of nanoseconds.
  const Pace& pace = beat->pace;
  for (const std::int64_t total :
       {pace.steps, pace.lanes, pace.lane_time.count(), pace.sum_time.count(),
        pace.recent_step.count(), pace.waited.count(), pace.watched.count()}) {
    if (total < 0 || total >= std::int64_t{1} << 60) return std::nullopt;
  }
  return message;
}

std::optional<ToRank> decode_to_rank(std::string_view frame) { return wire::decode<ToRank>(frame); }

}  // namespace stepwell
