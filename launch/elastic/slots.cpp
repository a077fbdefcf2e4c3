#include "launch/elastic/slots.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"

namespace stepwell::launch {

HostSlots::HostSlots(const std::vector<Host>& hosts) {
  for (const Host& host : hosts) records_.push_back({host});
}

HostSlots::Record& HostSlots::record_of(const std::string& host) {
  const auto found = std::ranges::find_if(
      records_, [&](const Record& record) { return record.host.name == host; });
  STEPWELL_CHECK(found != records_.end());
  return *found;
}

HostSlots::Slot HostSlots::take(const std::string& host) {
  Slot slot{host};
  std::set<int>& taken = record_of(host).taken;
  while (!taken.insert(slot.local_rank).second) ++slot.local_rank;
  return slot;
}

void HostSlots::free(const Slot& slot) { record_of(slot.host).taken.erase(slot.local_rank); }

std::optional<std::string> HostSlots::choose(const std::vector<std::string>& failing,
                                             const std::set<std::string>& closed, bool standby,
                                             Instant now) const {
  const auto order = [&](const Record& record) {
    const bool full = std::cmp_greater_equal(record.taken.size(), record.host.slots);
    // The second is for a host that was lost, and may still be down.
    return std::tuple(full, record.next_rest, std::ranges::count(failing, record.host.name),
                      record.false_starts);
  };
  const Record* best = nullptr;
  for (const Record& record : records_) {
    const bool room = std::cmp_less(record.taken.size(), record.host.slots + (standby ? 1 : 0));
    if (!room || now < record.rests_until || record.false_starts >= kMaxFalseStarts ||
        closed.contains(record.host.name)) {
      continue;
    }
    if (best == nullptr || order(record) < order(*best)) best = &record;
  }
  return best == nullptr ? std::nullopt : std::optional(best->host.name);
}

void HostSlots::rest(const std::string& host, Instant until) {
  Instant& rests_until = record_of(host).rests_until;
  rests_until = std::max(rests_until, until);
}

void HostSlots::note_lost(const std::string& host, Instant now) {
  Duration& next = record_of(host).next_rest;
  rest(host, now + std::exchange(next, std::min(2 * next, kLongestRest)));
}

void HostSlots::note_joined(const std::string& host) {
  Record& record = record_of(host);
  record.false_starts = 0;
  record.next_rest = kFirstRest;
}

bool HostSlots::note_false_start(const std::string& host, Instant now) {
  const int count = ++record_of(host).false_starts;
  if (count > 1)
    rest(host, now + std::chrono::milliseconds(50 << std::min(count, kMaxFalseStarts)));
  return count != kMaxFalseStarts;
}

}  // namespace stepwell::launch
