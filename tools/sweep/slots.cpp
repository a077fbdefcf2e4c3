#include "tools/sweep/slots.h"

#include <filesystem>

#include "base/machine.h"
#include "base/words.h"
#include "tools/trials/folder_store.h"
#include "tools/trials/record.h"

namespace stepwell::sweep {
namespace {

// The first of these variables that holds a number.
std::optional<int> number_from(std::initializer_list<const char*> variables) {
  for (const char* name : variables) {
    const std::optional<int> number = whole_number(environment_variable(name).value_or(""));
    if (number && *number >= 0 && *number < 100'000) return number;
  }
  return std::nullopt;
}

}  // namespace

Slots::Slots(const std::string& root, int count, int threads_each, int rank, SweepInbox& reports) {
  site_.env = Env::system({}, [this] { return site_.stop == StopLevel::kKill; });
  site_.root = open_store(root, site_.env);
  const int first = count * number_from({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                                         "LOCAL_RANK", "SLURM_LOCALID"})
                                .value_or(0);
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  try {
    for (int slot = 0; slot < count; ++slot) {
      threads_.emplace_back(
          [=, this, &reports] { work({first + slot, threads_each, program}, rank, reports); });
    }
  } catch (...) {
    close();
    throw;
  }
}

Slots::~Slots() { close(); }

void Slots::close() {
  stop(false);
  for (std::size_t i = 0; i < threads_.size(); ++i) orders_.push(std::nullopt);
  for (std::thread& thread : threads_) thread.join();
}

void Slots::stop(bool kill) {
  site_.stop = std::max<StopLevel>(site_.stop, kill ? StopLevel::kKill : StopLevel::kAsked);
}

bool Slots::sees_trial(const std::string& name) const try {
  return !site_.root->is_local() || site_.root->absence_lag() > Duration::zero() ||
         has_trial_record(*folder_store(site_.root, name), 1);
} catch (const Error&) {
  return true;
}

void Slots::work(const SlotPlace& place, int rank, SweepInbox& reports) {
  while (true) {
    const std::optional<std::optional<TrialOrder>> order = orders_.pop(std::chrono::hours(1));
    if (!order) continue;
    if (!*order) return;
    reports.push({rank, attempt_trial(**order, site_, place)});
  }
}

int granted_processors() {
  const int usable = usable_processors();
  return std::clamp(number_from({"SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"}).value_or(usable), 1,
                    usable);
}

}  // namespace stepwell::sweep
