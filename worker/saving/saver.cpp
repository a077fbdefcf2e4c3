#include "worker/saving/saver.h"

#include <malloc.h>

#include "base/error.h"
#include "storage/run/checkpoint/seal.h"
#include "storage/run/ownership/settle.h"

namespace stepwell {
namespace {

using Activity = Progress::Activity;

constexpr Duration kRepeatWaitNotice = std::chrono::seconds(30);

// malloc keeps what each thread frees for that thread, so with large metadata every stage of a save
// would hold on to a copy.
void release_copies_of(std::size_t report_bytes) {
  if (report_bytes >= 16 * kMiB) malloc_trim(0);
}

}  // namespace

// The elected writer's work, on a thread of its own so that a stall there holds up no shard.
class Saver::Publisher {
 public:
  Publisher(RankLink& link, const SaveDestination& destination)
      : work_(std::make_shared<Work>(link, destination)) {}

  void publish(to_rank::Elected elected) {
    thread_.post([work = work_, elected = std::move(elected)]() mutable {
      work->publish(std::move(elected));
    });
  }

 private:
  struct Work {
    Work(RankLink& link, const SaveDestination& to)
        : rank(link.rank()),
          env(link.env()),
          send(link.send()),
          destination(to),
          log(to.store, env) {}

    void publish(to_rank::Elected elected) {
      to_master::PublishResult result{.number = elected.number};
      const std::size_t report_bytes = elected.reports.front().size();
      try {
        const entry::Publish entry =
            seal_checkpoint(*destination.store, env,
                            {destination.run_id, elected.id, std::move(elected.reports), rank});
        result.writer = publish_checkpoint(log, entry);
        result.bytes = entry.bytes;
      } catch (...) {
        result.problem = current_problem();
      }
      release_copies_of(report_bytes);
      send(std::move(result));
    }

    int rank;
    Env env;
    Revocable<ToMaster> send;
    SaveDestination destination;
    RunLog log;
  };

  std::shared_ptr<Work> work_;
  TaskThread thread_;
};

Saver::Saver(RankLink& link, const TrackedState& state, Layout& layout)
    : link_(link),
      state_(state),
      layout_(layout),
      bytes_at_start_(state.bytes()),
      capturer_(link, state, layout, link.options(), Snapshot::Buffer::kOwn) {}

void Saver::connect(SaveDestination destination) {
  destination_ = std::move(destination);
  // Restoring may have brought more to save, such as an optimizer's state.
  layout_.agree();
  if (state_.bytes() > bytes_at_start_) capturer_.snapshot().retarget(layout_.duties());
  capturer_.snapshot().note_start();
  shard_thread_.post(capturer_.snapshot().warming_up());
  link_.when_elected([publisher = std::make_shared<Publisher>(link_, destination_)](
                         to_rank::Elected elected) { publisher->publish(std::move(elected)); });
}

void Saver::settle() {
  const std::optional<std::int64_t> saving = link_.mailbox().with(&Rank::saving);
  if (!saving) return;
  const Doing waiting(link_.mailbox(), Activity::kWaiting,
                      fmt::format("the save of step {}", *saving));
  link_.mailbox().await([](const Rank& rank) { return !rank.saving(); });
}

void Saver::wait_for_earlier_save(std::int64_t step) {
  const std::int64_t saving = link_.mailbox().with(&Rank::saving).value_or(step);
  const Instant now = link_.env().clock->now();
  if (saving != step && link_.rank() == 0 && now >= quiet_until_) {
    link_.env().log.info(
        "step {} waits for the save of step {}, which is still in flight; if this keeps happening, "
        "save less often",
        step, saving);
    quiet_until_ = now + kRepeatWaitNotice;
  }
  settle();
}

void Saver::save(std::int64_t step, const std::function<CheckpointExtras()>& prepare) {
  wait_for_earlier_save(step);
  link_.mailbox().throw_if_failed();
  if (link_.mailbox().with(&Rank::published_step) == step) return;
  start_save(prepare);
  if (!capturer_.snapshot().streams()) return;
  settle();
  capturer_.snapshot().let_go();
}

void Saver::start_save(const std::function<CheckpointExtras()>& prepare) {
  const Doing copying(link_.mailbox(), Activity::kDeclared, "its snapshot (timeouts.save)",
                      link_.options().timeouts.save);
  CheckpointExtras extras = prepare();
  const bool agreed = layout_.agree_for_save(link_.mailbox().with(&Rank::save_problem).has_value());
  const Rank::Save save = link_.mailbox().with(&Rank::begin_save);
  link_.send()(save.begun);
  if (save.stuck) {
    link_.send()(to_master::ShardsWritten{
        .number = save.begun.number,
        .problem = Problem{ErrorCode::kTimeout,
                           fmt::format("it is still stuck writing an earlier save to {}; check "
                                       "that storage answers there",
                                       destination_.store->url(""))}});
  } else if (!agreed) {
    link_.report()({.number = save.begun.number,
                    .problem = Problem{ErrorCode::kFailed,
                                       "its parts have moved to other boxes, which the ranks will "
                                       "check for at every save from the next on"}},
                   {});
  } else {
    snapshot_and_write(save, std::move(extras));
  }
}

void Saver::snapshot_and_write(const Rank::Save& save, CheckpointExtras extras) {
  const auto& [number, id] = save.begun;
  Capturer::Write write;
  try {
    capturer_.follow_changes();
    write = capturer_.capture(number, id, save.writer);
  } catch (...) {
    // Or the master would keep the failed job alive for shards that never come.
    if (!link_.mailbox().failed()) {
      link_.report()({.number = save.begun.number, .problem = current_problem(), .fatal = true},
                     {});
    }
    throw;
  }
  if (destination_.recorder) destination_.recorder->log_saved(id.step, extras.metrics);
  shard_thread_.post([write = std::move(write), recorder = destination_.recorder,
                      store = destination_.store, report = link_.report(), save,
                      extras = std::move(extras)]() mutable {
    auto [result, explanation] = write(*store, extras, save.follows_published);
    extras = {};
    release_copies_of(result.report.size());
    // Or a job killed just after this save would leave a hole in its curves.
    if (recorder) recorder->flush();
    report(std::move(result), std::move(explanation));
  });
}

}  // namespace stepwell
