#pragma once

#include <mutex>
#include <random>

#include "storage/run/ownership/claim.h"
#include "storage/run/ownership/heartbeat.h"
#include "storage/run/ownership/settle.h"
#include "storage/run/retention/collector.h"
#include "tests/support/faulty_store.h"
#include "tests/support/helpers.h"
#include "tests/support/manual_clock.h"
#include "tests/support/memory_store.h"
#include "tests/support/small_checkpoint.h"

namespace stepwell::test {

using namespace std::chrono_literals;
using Call = FaultyStore::Call;
using Steps = std::vector<std::int64_t>;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// What a job's master does to a run, through a store of its own.
struct Job {
  Job(const std::shared_ptr<Store>& shared, Env job_env)
      : store(std::make_shared<FaultyStore>(shared)), env(std::move(job_env)), log(store, env) {
    request.claim.process = {.host = "node07", .pid = 4711};
    request.claim.owner_timeout = 30s;
    request.claim.side_files = {"config.json"};
  }

  void start() {
    owner = claim_run(*store, log, env, request).owner;
    collector.emplace(store, log, env, owner);
  }

  entry::Publish write(std::int64_t step, const Metrics& metrics = {}) {
    return write_small_checkpoint(*store, env, log.state().run_id, {step, owner, 1},
                                  {{{"note", "hello"}}, metrics, {{"config.json", "{}"}}});
  }

  CheckpointId save(std::int64_t step, const Metrics& metrics = {}) {
    const entry::Publish publish = write(step, metrics);
    publish_checkpoint(log, publish);
    return publish.id;
  }

  void beat(Heartbeat status = {}) {
    status.counter = ++beats;
    status.unix_ms = env.clock->unix_ms();
    write_heartbeat(*store, owner, status);
  }

  void finish(entry::Finish::Outcome outcome = entry::Finish::Outcome::kCompleted,
              const std::string& message = "") {
    log.append(entry::Finish{owner, outcome, 99, message});
  }

  Collector::Round collect() { return collector->collect(); }

  std::shared_ptr<FaultyStore> store;
  Env env;
  RunLog log;
  ClaimRequest request;
  std::string owner;
  std::optional<Collector> collector;
  std::uint64_t beats = 0;
};

// A run in a temporary folder, on a manual clock.
class RunFixture : public testing::Test {
 protected:
  void use_bucket() { store = std::make_shared<MemoryStore>(); }

  Job& new_job() { return *jobs_.emplace_back(std::make_unique<Job>(store, env)); }

  Job& start_job(const Keep& keep = {}) {
    Job& job = new_job();
    job.request.claim.keep = keep;
    job.request.takeover = true;
    job.start();
    return job;
  }

  RunState read_state() { return RunLog(store, env).refresh(); }

  Steps live_steps() {
    Steps steps;
    for (const CheckpointRecord& record : read_state().checkpoints) {
      steps.push_back(record.published.id.step);
    }
    return steps;
  }

  std::vector<std::string> names_in(const std::string& key, bool recursive = false) {
    std::vector<std::string> names;
    for (const ListItem& item : store->list(key, {recursive})) names.push_back(item.name);
    return names;
  }

  Steps stored_steps() {
    Steps steps;
    for (const std::string& name : names_in("steps")) steps.push_back(std::stoll(name));
    return steps;
  }

  std::string content(const std::string& key) { return store->read(key, kGiB).value(); }

  void flip_bit(const std::string& key, std::size_t from_end = 5) {
    std::string bytes = content(key);
    bytes[bytes.size() - from_end] ^= 1;
    store->put(key, bytes);
  }

  std::string model_file(const CheckpointId& id) {
    for (const std::string& name : names_in(id.folder())) {
      if (name.ends_with(".safetensors")) return id.folder() + '/' + name;
    }
    throw std::runtime_error("no model file in " + id.folder());
  }

  // How many messages have held `words`.
  int said(std::string_view words) {
    const std::lock_guard lock(mutex_);
    int count = 0;
    for (const std::string& message : messages_) count += message.find(words) != message.npos;
    return count;
  }

  LogSink sink = [this](LogLevel, std::string_view message) {
    const std::lock_guard lock(mutex_);
    messages_.emplace_back(message);
  };
  TempFolder folder;
  std::string location = folder.path() / "runs/mnist";
  std::shared_ptr<ManualClock> clock = std::make_shared<ManualClock>();
  Env env{clock, Env::system().random, Logger(sink)};
  std::shared_ptr<Store> store = open_store(location, env);

 private:
  std::mutex mutex_;
  std::vector<std::string> messages_;
  std::vector<std::unique_ptr<Job>> jobs_;
};

}  // namespace stepwell::test
