#include "tools/trials/assure.h"

#include "base/error.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/reading/run_view.h"
#include "storage/run/retention/pin.h"

namespace stepwell {
namespace {

constexpr const char* kHolder = "stepwell best";

bool may_retire(const RunState& run) {
  const bool complete = run.finish && run.finish->outcome == entry::Finish::Outcome::kCompleted;
  return !complete && run.claim->keep.last != Keep::kAll;
}

void verify_all(RunView& view, const entry::Publish& published) try {
  CheckpointReader reader(view.store(), view.env(), published.id, published.manifest_hash);
  for (std::size_t file = 0; file < reader.manifest().files.size(); ++file) {
    reader.verify_file(file);
  }
} catch (const Error& error) {
  throw view.with_log([&](RunLog& log) {
    return explain_failed_read(*view.store(), log, view.env(), published.id, error);
  });
}

// Nobody renews this pin. It replaces those of earlier calls, so that polling piles none up.
void leave_pin(RunView& view, const CheckpointId& id, Duration hold) {
  view.with_log([&](RunLog& log) {
    const auto earlier = log.state().pins;
    const entry::Pin left = take_pin(*view.store(), log, view.env(), id, kHolder, hold);
    for (const auto& [token, pin] : earlier) {
      if (pin.id == id && pin.reader == kHolder && pin.timeout <= left.timeout) {
        release_pin(*view.store(), log, token);
      }
    }
  });
}

}  // namespace

void assure_checkpoint(const std::string& run, const std::string& id, const RankOptions& options) {
  const auto view =
      std::make_shared<RunView>(run, ReaderOptions{.log = options.log},
                                Env::system(options.log, options.interrupted), open_store);
  view->refresh();
  bool needs_pin = false;
  const entry::Publish published = view->with_log([&](const RunLog& log) {
    const CheckpointRecord* record = log.state().find(CheckpointId::parse(id).value());
    if (record == nullptr) throw make_error(ErrorCode::kRetired, "{} has been retired", id);
    needs_pin = may_retire(log.state());
    return record->published;
  });
  const Lease lease = needs_pin ? view->pin(published.id) : Lease();
  verify_all(*view, published);
  if (!lease.token().empty() && options.hold > Duration::zero()) {
    leave_pin(*view, published.id, options.hold);
  }
}

}  // namespace stepwell
