#include "tools/doctor/gpu_checks.h"

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"
#include "base/words.h"
#include "coordinator/handshake.h"
#include "device/nccl.h"
#include "tools/doctor/gpu_trials.h"

namespace stepwell {
namespace {

constexpr Duration kGpuPatience = std::chrono::minutes(2);

GpuRanks lone_rank() {
  return {.gather = [](const std::string& mine) { return std::vector{mine}; }};
}

}  // namespace

Poll GpuChecks::deadline_for(std::string what) const {
  return [this, what = std::move(what), end = std::chrono::steady_clock::now() + kGpuPatience] {
    interruption_.check();
    if (std::chrono::steady_clock::now() < end) return;
    throw make_error(ErrorCode::kTimeout,
                     "{} has not ended in {}; check the GPUs with nvidia-smi, and NCCL with "
                     "NCCL_DEBUG=WARN",
                     what, format_duration(kGpuPatience));
  };
}

bool GpuChecks::check_extra(const std::string& name, const std::function<std::string()>& test) {
  try {
    findings_.add(name, Findings::Outcome::kOk, test());
    return true;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) throw;
    if (error.code() == ErrorCode::kInvalid) {
      findings_.add(name, Findings::Outcome::kWarning, error.what());
    } else {
      findings_.fail(name, error);
    }
    return false;
  }
}

void GpuChecks::check_driver(const Group& group) {
  try {
    if (!returns_within(kGpuPatience, [group] { (void)group.gpu(); })) {
      throw make_error(ErrorCode::kTimeout,
                       "CUDA has not started on {} in {}; check that host with nvidia-smi",
                       host_name(), format_duration(kGpuPatience));
    }
    const Gpu gpu(group.gpu());
    const GpuFacts facts = gpu.facts();
    const auto [free, total] = gpu.memory();
    findings_.add(
        "driver", Findings::Outcome::kOk,
        fmt::format("for CUDA {}, with {}; {} is {} (compute capability {}.{}), and has "
                    "{} of {} free",
                    cuda_version_text(driver_version()), count_of(count_gpus(), "GPU"), gpu.name(),
                    facts.name, facts.major, facts.minor, format_bytes(free), format_bytes(total)));
    gpu_ = gpu;
  } catch (const Error& error) {
    // A host without a GPU, such as a login node, is not at fault.
    const bool too_old = driver_version() > 0 && driver_version() < kOldestDriver;
    if (error.code() != ErrorCode::kInvalid || too_old) return findings_.fail("driver", error);
    findings_.add("driver",
                  has_driver() ? Findings::Outcome::kWarning : Findings::Outcome::kSkipped,
                  error.what());
  }
}

void GpuChecks::check_copy(std::uint64_t size) {
  findings_.check("GPU copy", [&] {
    const auto [save, restore] = save_and_restore(*gpu_, size, kGpuPatience, interruption_);
    return fmt::format(
        "{} on {} was saved in {:.2f} s, and restored with the same bytes in {:.2f} s",
        format_bytes(size), gpu_->name(), to_seconds(save), to_seconds(restore));
  });
  Checkup::Check& check = findings_.diagnosis.checks.back();
  if (check.outcome != Findings::Outcome::kOk || !pinning_failed()) return;
  check.outcome = Findings::Outcome::kWarning;
  check.detail +=
      ", but through memory that is not pinned, so saves hold training up for longer; give the job "
      "more memory, or raise `ulimit -l`";
}

bool GpuChecks::check_nccl() {
  std::string found;
  try {
    found = fmt::format("{} in {}", nccl::version(), nccl::library().library.path());
  } catch (const Error& error) {
    findings_.add("NCCL", gpu_ ? Findings::Outcome::kWarning : Findings::Outcome::kSkipped,
                  fmt::format("{}. It is needed only to sum lanes on several GPUs, and a program "
                              "that imports PyTorch has PyTorch's",
                              error.what()));
    return false;
  }
  return check_extra("NCCL", [&] {
    if (!gpu_) return found + "; not started, as there is no GPU";
    (void)make_nccl_network(*gpu_, lone_rank(), deadline_for("starting NCCL"));
    return found + ", which starts";
  });
}

void GpuChecks::check_alone(const Group& group, std::uint64_t size) {
  check_driver(group);
  if (gpu_) {
    check_copy(size);
    can_sum_ = check_extra("GPU kernels", [&] {
      sum_known_lanes(*gpu_, lone_rank(), deadline_for("a sum on the GPU"));
      return "the driver compiles them, and they sum correctly";
    });
  } else {
    for (const char* name : {"GPU copy", "GPU kernels"}) {
      findings_.add(name, Findings::Outcome::kSkipped, "it needs a GPU");
    }
  }
  can_sum_ = check_nccl() && can_sum_;
}

void GpuChecks::check_together(const Group& group, RankChecks& ranks) {
  const std::vector<std::string> versions =
      ranks.gather(can_sum_ ? nccl::version() : "", "the ranks to try their GPUs");
  if (std::ranges::any_of(versions, &std::string::empty)) {
    return findings_.add("NCCL sum", Findings::Outcome::kSkipped,
                         "it needs a GPU, its kernels and NCCL on every rank");
  }
  check_extra("NCCL sum", [&] {
    if (const auto odd = describe_odd_ranks(ranks.roster(), "NCCL", versions)) {
      throw make_error(ErrorCode::kMismatch, "{}; a job needs the same on every rank", *odd);
    }
    const Poll poll = deadline_for("a sum over NCCL");
    // Apart from the other checks' messages, since a rank that fails here goes on to those.
    const std::shared_ptr<Communicator> own = group.communicator().duplicate(poll);
    const Gather gather = [&](const std::string& mine) { return own->all_gather(mine, poll); };
    sum_known_lanes(*gpu_, {group.rank(), group.size(), gather}, poll);
    return fmt::format("{} GPUs sum correctly", group.size());
  });
}

}  // namespace stepwell
