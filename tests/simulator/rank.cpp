#include "tests/simulator/rank.h"

#include "base/error.h"
#include "base/overloaded.h"
#include "storage/run/checkpoint/seal.h"
#include "storage/run/ownership/settle.h"
#include "tests/simulator/faulty_store.h"
#include "tests/simulator/job.h"

namespace stepwell::sim {
namespace {

constexpr int kLastSaveAttempts = 3;
constexpr int kMostSilentBeats = 8;

}  // namespace

Rank::Rank(World& world, Job& job, Process& process, int number, int ranks)
    : world_(world),
      job_(job),
      process_(process),
      number_(number),
      env_(world.env_for(process)),
      store_(open_faulty_store(world, process)),
      shard_(number, ranks) {
  world.spawn(process, [this] { main(); });
}

void Rank::main() {
  shard_thread_.emplace();
  writer_thread_.emplace();
  beat();
  try {
    if (number_ == 0) job_.open_run();
    world_.scheduler.await([&] { return started_; });
    train();
  } catch (const Error& error) {
    job_.send(number_, to_master::Failure{{error.code(), error.what()}});
  }
}

void Rank::train() {
  published_step_ = destination_.resumed_step;
  step_ = published_step_.value_or(0);
  while (step_ < job_.options().steps && !stopping_) {
    world_.scheduler.sleep(world_.random.up_to(world_.units(3)));
    job_.meet(number_, step_ + 1);
    arrive(step_ + 1);
  }
  gate_.close();
  for (int attempt = 1; save(), settle(), published_step_ != step_; ++attempt) {
    if (attempt == kLastSaveAttempts) throw Error(ErrorCode::kFailed, "the last save failed");
    world_.scheduler.sleep(job_.options().checkpoint.retry_after);
  }
  if (number_ == 0) job_.finish(step_ >= job_.options().steps, step_);
}

void Rank::arrive(std::int64_t step) {
  world_.scheduler.await([&] { return !gate_.must_wait(step); });
  step_ = step;
  const std::int64_t every = job_.options().checkpoint.every_steps;
  bool save_now = every > 0 && step % every == 0;
  for (const to_rank::Decision& decision : gate_.pass(step)) {
    if (!decision.stop && !decision.save_number) continue;
    job_.acted(++decisions_, step);
    stopping_ = stopping_ || decision.stop;
    save_now = save_now || decision.save_number == save_number_ + 1;
  }
  if (save_now) save();
}

void Rank::save() {
  settle();
  if (published_step_ == step_) return;
  id_ = {step_, destination_.owner, step_ == id_.step ? id_.attempt + 1 : 1};
  in_flight_ = true;
  job_.send(number_, to_master::SaveBegun{++save_number_, id_});
  if (std::exchange(writing_, true)) {
    job_.send(number_, to_master::ShardsWritten{.number = save_number_,
                                                .problem = Problem{ErrorCode::kTimeout, "stuck"}});
    return;
  }
  shard_thread_->post([this, number = save_number_, id = id_] { write_shard(number, id); });
}

void Rank::settle() {
  if (!std::exchange(in_flight_, false)) return;
  world_.scheduler.await([&] { return verdicts_.contains(save_number_); });
  if (verdicts_[save_number_]) published_step_ = id_.step;
}

void Rank::write_shard(std::int64_t number, const CheckpointId& id) {
  to_master::ShardsWritten result{.number = number};
  CheckpointExtras extras;
  if (number_ == 0 && job_.options().keep.best)
    extras.metrics["loss"] = world_.random.between(0, 9);
  try {
    result.report = shard_.write(*store_, id, extras);
  } catch (const Error& error) {
    result.problem = {error.code(), error.what()};
  }
  writing_ = false;
  job_.send(number_, std::move(result));
}

void Rank::publish(to_rank::Elected elected) {
  if (!writer_log_) writer_log_.emplace(store_, env_);
  to_master::PublishResult result{.number = elected.number};
  try {
    const entry::Publish entry = seal_checkpoint(
        *store_, env_, {destination_.run_id, elected.id, std::move(elected.reports), number_});
    result.writer = publish_checkpoint(*writer_log_, entry);
    result.bytes = entry.bytes;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kNotOwner) world_.count("publishes that were fenced");
    result.problem = {error.code(), error.what()};
  }
  job_.send(number_, std::move(result));
}

void Rank::beat() {
  if (++silent_beats_ > kMostSilentBeats) return world_.scheduler.kill(process_);
  // Only silence is the simulator's concern, and a waiting rank is blamed for nothing else.
  job_.send(number_, to_master::Beat{{.step = step_, .activity = Progress::Activity::kWaiting}});
  world_.scheduler.after(job_.pulse_interval(), &process_, [this] { beat(); });
}

void Rank::receive(ToRank message) {
  silent_beats_ = 0;
  const Overloaded handle{
      [&](to_rank::RoundAnswer& /*start*/) { started_ = true; },
      [&](to_rank::Elected& elected) {
        writer_thread_->post(
            [this, elected = std::move(elected)]() mutable { publish(std::move(elected)); });
      },
      [&](to_rank::SaveVerdict& verdict) { verdicts_[verdict.number] = !verdict.problem; },
      [&](to_rank::Proposal& /*proposal*/) {
        const std::chrono::milliseconds pace(world_.random.pick({100, 100, 20, 10}));
        job_.send(number_, gate_.promise(step_, pace));
      },
      [&](to_rank::Decision& decision) { gate_.decided(std::move(decision)); },
      [&](to_rank::End& /*end*/) {
        // Background threads get a moment to end their work.
        world_.scheduler.after(world_.random.up_to(world_.units(1)), &process_,
                               [this] { world_.scheduler.kill(process_); });
      },
      [](auto& /*other*/) {},
  };
  std::visit(handle, message);
  world_.scheduler.notify(process_);
}

}  // namespace stepwell::sim
