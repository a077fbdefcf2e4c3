#include "worker/generation.h"

#include "base/error.h"
#include "coordinator/handshake.h"
#include "worker/startup/compare_ranks.h"
#include "worker/startup/open_run.h"

namespace stepwell {

using Activity = Progress::Activity;

Generation::Generation(Group group, LastingState& lasting)
    : group_(std::move(group)), lasting_(lasting), link_(group_.communicator(), lasting) {}

void Generation::start(const Succession& succession, const std::function<void()>& hand_over) {
  const RunOptions& options = lasting_.options;
  TrackedState& tensors = lasting_.tensors;
  Communicator& ranks = group_.communicator();
  link_.inspector().follow_this_thread();
  // In mid-run, what is tracked is up to date only at a save, so that is when saves are planned.
  const bool in_mid_run = succession.step.has_value();
  const TrackedState nothing;
  roster_ = compare_ranks(link_, ranks.versions(), in_mid_run ? nothing : tensors);
  try {
    if (options.gradients.count > 0) lanes_.emplace(link_, ranks, tensors.stream());
  } catch (const Error& error) {
    // By now the framework may hold all of the GPU's memory, which it does not after a restart.
    if (!in_mid_run || !options.gradients.device.is_gpu() || error.code() != ErrorCode::kInvalid)
      throw;
    throw Error(ErrorCode::kFailed, error.what());
  }
  if (lanes_ && link_.rank() == 0 && !in_mid_run) {
    if (const auto idle = describe_idle_ranks(options.gradients.lanes, link_.size())) {
      link_.env().log.warn("{}", *idle);
    }
    const Carrier carrier = describe_sum(ranks, lanes_->sum(), options.gradients);
    if (link_.size() > 1) link_.env().log.info("{}", carrier.name);
    if (!carrier.warning.empty()) link_.env().log.warn("{}", carrier.warning);
  }
  tensors.keep_only(lanes_ ? lanes_->own_slices() : std::nullopt);
  inheritance_ = memory::Inheritance::open(link_);
  in_mid_run ? hand_over() : plan_saves();

  std::vector<std::string> side_files;
  side_files.reserve(lasting_.extras.side_files.size());
  for (const auto& [name, content] : lasting_.extras.side_files) side_files.push_back(name);
  OpenedRun opened = open_run(link_, open_store(options.location, link_.env()), roster_, tensors,
                              layout_ && layout_->has_subsets(), std::move(side_files),
                              lasting_.before_restore, succession, inheritance_.get());
  opened.metadata.merge(lasting_.extras.metadata);
  lasting_.extras.metadata = std::move(opened.metadata);
  lasting_.step = opened.start.step.value_or(opened.start.resumed_step.value_or(0));
  recorder_ = opened.destination.recorder;
  destination_ = std::move(opened.destination);
  if (saver_) saver_->connect(std::move(destination_));
  owner_ = opened.start.owner;
  if (!in_mid_run) {
    // Or a run that often goes on from memory might never save.
    const memory::Note note = inheritance_ ? inheritance_->note() : memory::Note{};
    lasting_.save_began = link_.env().clock->now() - note.unsaved;
    lasting_.saved_step = note.saved_step;
    memory::set_from_bits(lasting_.extras.metrics, note.metrics);
    owes_save_ = note.saved_step > opened.start.resumed_step.value_or(0);
    if (owes_save_ && link_.rank() == 0) {
      link_.env().log.info("the save of step {} was cut short, so the next step is saved",
                           note.saved_step);
    }
  }
  opened.setup.since_save = link_.env().clock->now() - lasting_.save_began;
  link_.mailbox().with(
      [&](Rank& rank) { rank.begin_training(opened.start, options.checkpoint.every_steps); });

  link_.round("the first step", "", [&](const auto& /*parts*/) {
    link_.master().begin_training(std::move(opened.setup), lasting_.step);
    return std::string();
  });
  link_.mailbox().with([](Rank& rank) {
    rank.progress.activity = Activity::kWorking;
    ++rank.progress.changes;
  });
  step_began_ = link_.env().clock->now();
}

void Generation::plan_saves() {
  layout_.emplace(link_, lasting_.tensors, roster_);
  saver_.emplace(link_, lasting_.tensors, *layout_);
  if (inheritance_) snapshots_.emplace(link_, lasting_.tensors, *layout_, roster_, *inheritance_);
}

void Generation::plan_saves_late(const std::function<CheckpointExtras()>& prepare) {
  if (saver_) return;
  const Doing planning(link_.mailbox(), Activity::kDeclared, "its snapshot (timeouts.save)",
                       lasting_.options.timeouts.save);
  prepare();
  plan_saves();
  saver_->connect(std::move(destination_));
}

void Generation::arrive(std::int64_t step, bool save) {
  const auto try_to_arrive = [step, took = link_.env().clock->now() - step_began_](Rank& rank) {
    return rank.arrive(step, took);
  };
  std::optional<Rank::Arrival> arrival = link_.mailbox().with(try_to_arrive);
  if (!arrival) {
    const Doing waiting(link_.mailbox(), Activity::kWaiting, "the master's decision");
    arrival = link_.mailbox().await(try_to_arrive);
  }
  const std::int64_t before = std::exchange(lasting_.step, step);
  watch_this_thread();
  for (to_rank::Decision& decision : arrival->decisions) {
    if (!decision.split.empty()) lanes_->set_split(std::move(decision.split));
  }
  save = std::exchange(owes_save_, false) || save || arrival->save;
  if (save) lasting_.saved_step = step;
  if (inheritance_) {
    snapshot_into_memory(memory::Snapshotter::is_due(lasting_.options.checkpoint, before, step,
                                                     !arrival->decisions.empty()));
  }
  if (save) this->save();
  step_began_ = link_.env().clock->now();
}

void Generation::end_batch() {
  const Instant now = link_.env().clock->now();
  const Duration took = now - std::max(step_began_, std::exchange(batch_began_, now));
  link_.mailbox().with([&](Rank& rank) {
    ++rank.pace.batches;
    rank.pace.recent_batch = took;
    ++rank.progress.changes;
  });
  watch_this_thread();
}

void Generation::watch_this_thread() {
  link_.inspector().follow_this_thread();
  // By now the program has loaded its libraries, and made its process groups.
  if (!std::exchange(has_stepped_, true) && !lanes_ && link_.size() > 1) {
    link_.inspector().measure_waiting();
  }
}

template <typename Work>
void Generation::pause_for_save(Work work, bool for_memory) {
  if (recorder_) recorder_->begin_save_pause();
  work();
  if (recorder_) recorder_->end_save_pause(for_memory);
}

void Generation::snapshot_into_memory(bool due) {
  const bool checks_fit = !std::exchange(has_arrived_, true) && snapshots_;
  if (!checks_fit && !due) return;
  bool prepared = false;
  const auto prepare = [&] {
    if (!std::exchange(prepared, true) && lasting_.before_save) lasting_.before_save();
    return CheckpointExtras{link_.rank() == 0 ? lasting_.extras.metadata : Settings{}};
  };
  const auto work = [&] {
    if (checks_fit) snapshots_->check_fit(prepare);
    if (!due) return;
    plan_saves_late(prepare);
    memory::Note note{lasting_.saved_step, link_.env().clock->now() - lasting_.save_began};
    if (link_.rank() == 0) note.metrics = memory::bits_of(lasting_.extras.metrics);
    if (recorder_) note.set_points(recorder_->unstored_points());
    snapshots_->take({lasting_.step, owner_}, prepare, note);
  };
  pause_for_save(work, true);
}

void Generation::save() {
  bool prepared = false;
  const auto prepare = [&] {
    lasting_.saved_step = lasting_.step;
    lasting_.save_began = link_.env().clock->now();
    if (!std::exchange(prepared, true) && lasting_.before_save) lasting_.before_save();
    return link_.rank() == 0 ? lasting_.extras : CheckpointExtras{};
  };
  pause_for_save([&] {
    plan_saves_late(prepare);
    saver_->save(lasting_.step, prepare);
  });
}

std::optional<Problem> Generation::wait_for_save() {
  if (saver_) pause_for_save([&] { saver_->settle(); });
  return link_.mailbox().with(&Rank::save_problem);
}

void Generation::guard() {
  if (saver_) pause_for_save([&] { saver_->guard(); });
  if (snapshots_) pause_for_save([&] { snapshots_->guard(); }, true);
}

void Generation::save_for_the_last_time() {
  for (save(); wait_for_save(); save()) {
    if (const auto problem = link_.mailbox().with(&Rank::last_save_failed)) {
      throw JobError({problem->code, problem->message});
    }
    const Doing pausing(link_.mailbox(), Activity::kWaiting, "another try of the last save");
    link_.env().clock->sleep(
        std::min<Duration>(std::chrono::seconds(1), lasting_.options.checkpoint.retry_after));
  }
}

// With nothing left to save, rank 0 would otherwise end the run under ranks that still train.
void Generation::meet_at_the_end() {
  link_.round("the end of the run", std::to_string(lasting_.step), [&](const auto& steps) {
    if (const auto odd = describe_odd_ranks(roster_, "finished at step", steps)) {
      throw make_error(ErrorCode::kMismatch, "{}. Every rank must train the same steps", *odd);
    }
    return std::string();
  });
}

Outcome Generation::finish(bool with_save) {
  Mailbox& mailbox = link_.mailbox();
  const std::int64_t step = lasting_.step;
  mailbox.with(&Rank::leave_loop);
  meet_at_the_end();
  if (snapshots_) snapshots_->settle();
  if (with_save) {
    save_for_the_last_time();
  } else if (const std::optional<Problem> problem = wait_for_save()) {
    throw JobError({problem->code, problem->message});
  }
  const bool stopped = lasting_.stopping() && !lasting_.complete();
  const Outcome outcome = stopped ? Outcome::kStopped : Outcome::kCompleted;
  // The others only wait for rank 0, whose limit is the one that counts.
  const Doing closing(mailbox, link_.rank() == 0 ? Activity::kDeclared : Activity::kWaiting,
                      "closing the run (timeouts.save)", lasting_.options.timeouts.save);
  if (link_.rank() == 0) {
    using End = RunHistory::Job::End;
    if (inheritance_) inheritance_->drop();
    recorder_->close(stopped ? End::kStopped : End::kCompleted, step, "");
    recorder_->flush();
    link_.master().finish(outcome, step);
  }
  mailbox.await(&Rank::ended);
  if (link_.rank() == 0 && stopped) {
    link_.env().log.info("stopped at step {}; start the job again{} to resume", step,
                         lasting_.options.from.empty() ? "" : " without --from");
  }
  return outcome;
}

void Generation::disband() {
  link_.mailbox().with(&Rank::leave_loop);
  meet_at_the_end();
  (void)wait_for_save();
  const Doing waiting(link_.mailbox(), Activity::kWaiting, "a regroup");
  if (link_.rank() == 0) link_.master().disband();
  link_.mailbox().await(&Rank::ended);
}

Error Generation::fail(const Error& error, bool blame_this_rank) {
  Error failure = link_.fail(error, blame_this_rank);
  if (lanes_) lanes_->abandon();
  // The caller may go on to change or free its tensors, and the save in flight may still land.
  if (saver_) saver_->let_go();
  if (snapshots_) snapshots_->let_go();
  if (failure.code() == ErrorCode::kRankFailed) group_.communicator().mark_broken();
  return failure;
}

}  // namespace stepwell
