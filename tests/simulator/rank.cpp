#include "tests/simulator/rank.h"

#include "base/error.h"
#include "storage/run/checkpoint/seal.h"
#include "storage/run/ownership/settle.h"
#include "tests/simulator/faulty_store.h"
#include "tests/simulator/job.h"

namespace stepwell::sim {
namespace {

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
  // Only silence is the simulator's concern, and a waiting rank is blamed for nothing else.
  protocol_.progress.activity = Progress::Activity::kWaiting;
}

void Rank::start() {
  shard_thread_.emplace();
  writer_thread_.emplace();
  beat();
  if (number_ == 0) job_.open_run();
  await([&] { return protocol_.take_round_answer().has_value(); });
}

void Rank::await(const std::function<bool()>& ready) {
  bool done = false;
  world_.scheduler.await([&] {
    done = ready();
    return done || problem_;
  });
  if (!done) throw Error(problem_->code, problem_->message);
}

void Rank::end_generation(const Problem& problem) {
  if (!problem_ && !protocol_.ended()) problem_ = problem;
  world_.scheduler.notify(process_);
}

void Rank::lose_master() { end_generation({ErrorCode::kRankFailed, "the master is gone", {0}}); }

void Rank::leave() {
  if (!std::exchange(has_left_, true)) job_.hang_up(number_);
}

void Rank::main() {
  try {
    start();
    train();
  } catch (const Error& error) {
    job_.send(number_, to_master::Failure{{error.code(), error.what()}});
  }
}

void Rank::connect(const std::string& run_id, const stepwell::Rank::Start& start) {
  run_id_ = run_id;
  protocol_.begin_training(start, job_.options().checkpoint.every_steps);
}

void Rank::train() {
  const std::int64_t& step = protocol_.progress.step;
  while (step < job_.options().steps && !protocol_.stopping()) {
    world_.scheduler.sleep(world_.random.up_to(world_.units(3)));
    job_.meet(number_, step + 1);
    arrive(step + 1);
  }
  save_last();
  if (number_ == 0) job_.finish(step >= job_.options().steps, step);
}

void Rank::save_last() {
  protocol_.leave_loop();
  for (save(); !settle(); save()) {
    if (const auto problem = protocol_.last_save_failed())
      throw Error(problem->code, problem->message);
    world_.scheduler.sleep(job_.options().checkpoint.retry_after);
  }
}

void Rank::disband() {
  protocol_.leave_loop();
  (void)job_.all_gather(number_, 0);
  (void)settle();
  if (number_ == 0) job_.disband();
  await([&] { return protocol_.ended(); });
}

void Rank::arrive(std::int64_t step, bool must_save) {
  const std::chrono::milliseconds took(world_.random.pick({100, 100, 20, 10}));
  std::optional<stepwell::Rank::Arrival> arrival;
  await([&] {
    arrival = protocol_.arrive(step, took);
    return arrival.has_value();
  });
  for (const to_rank::Decision& decision : arrival->decisions) {
    if (decision.stop || decision.save_number) job_.acted(++decisions_, step);
  }
  if (arrival->save || must_save) save();
}

void Rank::save() {
  if (settle()) return;
  const stepwell::Rank::Save save = protocol_.begin_save();
  job_.send(number_, save.begun);
  if (save.stuck) {
    job_.send(number_, to_master::ShardsWritten{.number = save.begun.number,
                                                .problem = Problem{ErrorCode::kTimeout, "stuck"}});
    return;
  }
  shard_thread_->post([this, save] { write_shard(save.begun.number, save.begun.id); });
}

// Whether the current step is then published.
bool Rank::settle() {
  await([&] { return !protocol_.saving(); });
  return protocol_.published_step() == protocol_.progress.step;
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
  protocol_.shards_written(number);
  job_.send(number_, std::move(result));
}

void Rank::publish(to_rank::Elected elected) {
  if (!writer_log_) writer_log_.emplace(store_, env_);
  to_master::PublishResult result{.number = elected.number};
  try {
    const entry::Publish entry =
        seal_checkpoint(*store_, env_, {run_id_, elected.id, std::move(elected.reports), number_});
    result.writer = publish_checkpoint(*writer_log_, entry);
    result.bytes = entry.bytes;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kNotOwner) world_.count("publishes that were fenced");
    result.problem = {error.code(), error.what()};
  }
  job_.send(number_, std::move(result));
}

void Rank::beat() {
  if (has_left_) return;
  if (++silent_beats_ > kMostSilentBeats) {
    return job_.options().elastic ? lose_master() : world_.scheduler.kill(process_);
  }
  job_.send(number_, to_master::Beat{protocol_.progress, protocol_.pace});
  world_.scheduler.after(job_.pulse_interval(), &process_, [this] { beat(); });
}

void Rank::receive(ToRank message) {
  silent_beats_ = 0;
  if (auto* elected = std::get_if<to_rank::Elected>(&message)) {
    return writer_thread_->post([this, elected = std::move(*elected)] { publish(elected); });
  }
  if (job_.options().elastic) {
    if (const auto* failing = std::get_if<to_rank::Failing>(&message))
      end_generation(failing->problem);
  } else if (std::holds_alternative<to_rank::End>(message)) {
    // Background threads get a moment to end their work.
    world_.scheduler.after(world_.random.up_to(world_.units(1)), &process_,
                           [this] { world_.scheduler.kill(process_); });
  }
  if (const auto reply = protocol_.receive(std::move(message))) job_.send(number_, *reply);
  world_.scheduler.notify(process_);
}

}  // namespace stepwell::sim
