#include "worker/startup/compare_ranks.h"

#include "base/hash.h"
#include "base/machine.h"
#include "base/text.h"
#include "coordinator/handshake.h"
#include "device/gpu.h"
#include "device/nccl.h"
#include "worker/startup/typed_round.h"

namespace stepwell {

struct Hello {
  std::string digest;
  std::string host;
  std::string processor;
  bool on_one_core = false;
};
STEPWELL_WIRE_FIELDS(Hello, it.digest, it.host, it.processor, it.on_one_core)
STEPWELL_WIRE_FIELDS(Facts, it.versions, it.settings, it.tensors)

namespace {

void add_gpu_facts(Facts& facts, const GradientOptions& gradients, int ranks) {
  const bool by_nccl = gradients.transport == GpuTransport::kNccl;
  if (by_nccl && ranks > 1) facts.versions["NCCL"] = nccl::version();
  facts.settings.insert({{"transport", by_nccl ? "nccl" : "mpi"},
                         {"gradient type", std::string(dtype_name(gradients.dtype))}});
}

bool sums_on_gpu(const RunOptions& options) {
  return options.gradients.count > 0 && options.gradients.device.is_gpu();
}

Facts facts_of(const RunOptions& options, const Settings& library_versions,
               const TrackedState& state, int ranks) {
  Facts facts{options.versions, run_identity(options), state.describe()};
  facts.versions.insert(library_versions.begin(), library_versions.end());
  facts.versions["stepwell"] = version();
  facts.settings.insert(options.config.begin(), options.config.end());
  // What ranks act on by themselves, unless the caller's config already has it under that name.
  facts.settings.insert({
      {"run", options.location},
      {"--from", options.from},
      {"--allow-change", options.allow_change ? "on" : "off"},
      {"last step", std::to_string(options.steps)},
      {"steps between saves", std::to_string(options.checkpoint.every_steps)},
      {"steps between snapshots", std::to_string(options.checkpoint.in_memory_steps)},
      {"time between snapshots", format_duration(options.checkpoint.in_memory_time)},
      {"checkpoint.shards", std::to_string(options.checkpoint.shards)},
      {"checkpoint.memory", std::to_string(options.checkpoint.memory)},
      {"checkpoint.compare", options.checkpoint.compare_all ? "all" : "sample"},
      {"gradient size", std::to_string(options.gradients.count)},
      {"gradients.in_place", options.gradients.in_place ? "on" : "off"},
      {"train.reduce", options.gradients.reduce == Reduce::kExact ? "exact" : "fast"},
      {"steps between audits", std::to_string(options.gradients.audit_steps)},
      {"timeouts.rank", format_duration(options.timeouts.rank)},
  });
  if (sums_on_gpu(options)) add_gpu_facts(facts, options.gradients, ranks);
  return facts;
}

void warn_of_machines(const Logger& log, const Roster& roster, const std::vector<Hello>& hellos) {
  std::vector<std::string> processors;
  std::vector<int> pinned;
  for (const Hello& hello : hellos) {
    if (hello.on_one_core) pinned.push_back(static_cast<int>(processors.size()));
    processors.push_back(hello.processor);
  }
  if (const auto odd = describe_odd_ranks(roster, "processor type", processors)) {
    log.warn(
        "{}. With mixed processor types, the result is no longer the same bit for bit at "
        "every rank count",
        *odd);
  }
  if (!pinned.empty() && roster.size() > 1) {
    log.warn(
        "{}: bound to one core, which background saving has to share with training; if there "
        "are cores to spare, start with `stepwell launch` or `mpirun --bind-to none`",
        roster.name(pinned));
  }
}

}  // namespace

Settings run_identity(const RunOptions& options) {
  Settings identity = options.identity;
  if (options.gradients.count > 0) {
    identity.emplace("train.lanes", std::to_string(options.gradients.lanes));
  }
  return identity;
}

std::string summing_processor(const RunOptions& options) {
  return sums_on_gpu(options) ? Gpu(options.gradients.device).facts().name : processor_type();
}

Roster compare_ranks(RankLink& link, const Settings& library_versions, const TrackedState& state) {
  const Facts facts = facts_of(link.options(), library_versions, state, link.size());
  const Hello hello{hash_text(wire::encode(facts)).hex(), host_name(),
                    summing_processor(link.options()),
                    usable_processors() == 1 && std::thread::hardware_concurrency() > 1};
  Roster roster;
  std::optional<Handshake> handshake;
  const std::vector<int> asked =
      typed_round(link, "the handshake", hello, [&](const std::vector<Hello>& hellos) {
        std::vector<std::string> digests;
        for (const Hello& one : hellos) {
          digests.push_back(one.digest);
          roster.hosts.push_back(one.host);
        }
        warn_of_machines(link.env().log, roster, hellos);
        return handshake.emplace(digests).ranks_to_ask();
      });

  if (!asked.empty()) {
    const bool is_asked = std::find(asked.begin(), asked.end(), link.rank()) != asked.end();
    typed_round(link, "the handshake", is_asked ? facts : Facts{},
                [&](const std::vector<Facts>& all) -> bool {
                  std::vector<Facts> samples;
                  samples.reserve(asked.size());
                  for (const int rank : asked)
                    samples.push_back(all[static_cast<std::size_t>(rank)]);
                  const Problem problem = handshake->explain(roster, samples);
                  throw Error(problem.code, problem.message);
                });
  }
  return roster;
}

}  // namespace stepwell
