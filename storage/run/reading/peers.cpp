#include "storage/run/reading/peers.h"

#include <algorithm>

#include "storage/run/ownership/claim.h"
#include "storage/run/retention/pin.h"

namespace stepwell {

void Peers::look(RunView& view, const std::vector<entry::Pin>& pins) {
  const Clock& clock = *view.env().clock;
  std::erase_if(watched_, [&](const auto& known) {
    return std::ranges::find(pins, known.first, &entry::Pin::pin) == pins.end();
  });
  for (const entry::Pin& pin : pins) {
    Watched& watched = watched_[pin.pin];
    const Instant began = clock.now();
    if (began < watched.next_look) continue;
    const std::optional<std::uint64_t> reading = read_pin_counter(*view.store(), pin.pin);
    watched.counter.observe(reading, began, clock.now());
    watched.next_look = began + pin.timeout / 8;
    watched.lapsed = is_known_dead(pin.process, view.process()) ||
                     watched.counter.stood_still(pin.timeout + view.store()->change_lag(),
                                                 view.store()->absence_lag());
  }
}

bool Peers::has_lapsed(const std::string& token) const {
  const auto found = watched_.find(token);
  return found != watched_.end() && found->second.lapsed;
}

}  // namespace stepwell
