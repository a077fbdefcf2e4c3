#include "base/error.h"
#include "tools/sweep/roles.h"
#include "tools/sweep/slots.h"

namespace stepwell::sweep {

int serve_sweep(int rank, const SweepTerms& terms, SweepLinks& links, SweepInbox& inbox,
                const launch::Signals& signals) {
  Slots slots(terms.root, terms.jobs, terms.threads, rank, inbox);
  while (true) {
    if (signals.take()) {
      slots.stop(false);
      links.send(0, SweepStop{});
    }
    std::optional<SweepLetter> letter = inbox.pop(kSweepPoll);
    if (!letter) continue;
    SweepMessage& message = letter->message;
    if (auto* order = std::get_if<TrialOrder>(&message)) {
      slots.give(std::move(*order));
    } else if (const auto* stop = std::get_if<SweepStop>(&message)) {
      slots.stop(stop->kill);
    } else if (const auto* end = std::get_if<SweepEnd>(&message)) {
      links.close(end->rank_lost);
      return end->status;
    } else if (const auto* lost = std::get_if<PeerLost>(&message)) {
      throw make_error(ErrorCode::kRankFailed,
                       "{} has lost the sweep's master, {}: {}; run the sweep again to resume",
                       links.name(rank), links.name(0), lost->reason);
    } else {
      links.send(0, message);
    }
  }
}

}  // namespace stepwell::sweep
