#include "worker/auditor.h"

#include <algorithm>

#include "base/hash.h"
#include "base/machine.h"
#include "coordinator/balancer.h"
#include "worker/startup/compare_ranks.h"
#include "worker/startup/typed_round.h"

namespace stepwell {

STEPWELL_WIRE_FIELDS(Workplace, it.host, it.processor)

namespace {

int number_of(const std::string& name, std::map<std::string, int>& numbers) {
  return numbers.emplace(name, numbers.size()).first->second;
}

Hash hash_on_gpu(const Gpu& gpu, Bytes bytes, GpuStream stream) {
  const PinnedBuffer staging(gpu, std::min<std::size_t>(bytes.size(), 16 * kMiB));
  GpuEvent copied(gpu);
  std::vector<Hash> hashes;
  for (std::size_t done = 0; done < bytes.size(); done += staging.bytes().size()) {
    const std::size_t size = std::min(staging.bytes().size(), bytes.size() - done);
    gpu.copy(staging.bytes().data(), bytes.data() + done, size, stream);
    copied.record(stream);
    copied.wait_up_to(GpuEvent::kLocalLimit);
    hashes.push_back(hash_bytes(staging.bytes().first(size)));
  }
  return hash_bytes(std::as_bytes(std::span(hashes)));
}

}  // namespace

Auditor::Auditor(RankLink& link, const GpuStream& stream)
    : link_(link),
      options_(link.options().gradients),
      stream_(stream),
      bytes_(options_.count * dtype_bits(options_.dtype) / 8) {
  const std::vector<std::string> mine{host_name(), summing_processor(link.options())};
  workplaces_ = typed_round(link, "setting up audits", mine, [&](const auto& ranks) {
    std::map<std::string, int> numbers;
    std::vector<Workplace> all;
    for (const std::vector<std::string>& rank : ranks) {
      roster_.hosts.push_back(rank.at(0));
      all.push_back({number_of(rank.at(0), numbers), number_of(rank.at(1), numbers)});
    }
    return all;
  });
  stopped_ = !Audit::plan(0, even_split(options_.lanes, link.size()), workplaces_);
  if (stopped_ && link.rank() == 0) {
    link.env().log.warn("no lane is audited, as that takes {}",
                        link.size() == 1 ? "two ranks" : "two hosts with one type of processor");
  }
  // Now, since later on the framework may hold all of the GPU's memory.
  if (!stopped_ && options_.device.is_gpu()) {
    spare_on_gpu_ = GpuBuffer(Gpu(options_.device), bytes_, "an audit");
  }
}

void Auditor::begin_step(const LaneSplit& split) {
  step_ = link_.mailbox().with([](const Rank& rank) { return rank.progress.step; });
  stage_ = Stage::kOwnLanes;
  hashes_.clear();
  audit_.reset();
  if (stopped_ || step_ % options_.audit_steps != 0) return;
  audit_ = Audit::plan(step_ / options_.audit_steps, split, workplaces_);
}

void Auditor::handed_out(const Lane& lane) {
  if (audit_ && audit_->lane == lane.index) in_hand_ = lane.data;
}

void Auditor::take_back() {
  if (in_hand_ == nullptr) return;
  const Bytes bytes(static_cast<const std::byte*>(std::exchange(in_hand_, nullptr)), bytes_);
  const Device device = options_.device;
  hashes_.push_back(
      (device.is_gpu() ? hash_on_gpu(Gpu(device), bytes, stream_) : hash_bytes(bytes)).hex());
}

Lane Auditor::spare_lane() {
  Lane lane{.index = audit_->lane, .accumulate = options_.clear};
  if (options_.device.is_gpu()) {
    lane.data = spare_on_gpu_.data<void>();
    if (options_.clear) Gpu(options_.device).clear(lane.data, bytes_, stream_);
  } else {
    if (spare_.bytes().empty()) spare_ = PageBuffer(bytes_);
    lane.data = spare_.bytes().data();
    if (options_.clear) std::ranges::fill(spare_.bytes(), std::byte{0});
  }
  if (options_.dtype == DType::kF32)
    lane.gradient = {static_cast<float*>(lane.data), options_.count};
  in_hand_ = lane.data;
  return lane;
}

std::optional<Lane> Auditor::next_lane() {
  if (!audit_) return std::nullopt;
  const int rank = link_.rank();
  if (stage_ == Stage::kOwnLanes) {
    stage_ = Stage::kChecking;
    if (rank == audit_->checker) return spare_lane();
  }
  if (stage_ == Stage::kChecking) {
    if (results_agree()) return std::nullopt;
    stage_ = Stage::kRepeating;
    if (rank == audit_->owner || rank == audit_->checker || rank == audit_->arbiter) {
      return spare_lane();
    }
  }
  judge();
  return std::nullopt;
}

bool Auditor::results_agree() {
  return typed_round(link_, "an audit", hashes_, [&](const auto& all) {
    return all.at(audit_->owner).at(0) == all.at(audit_->checker).at(0);
  });
}

void Auditor::judge() {
  const bool fails = typed_round(link_, "an audit", hashes_, [&](const auto& all) {
    const auto& owner = all.at(audit_->owner);
    const auto& checker = all.at(audit_->checker);
    AuditResults results{owner.at(0), owner.at(1), checker.at(0), checker.at(1)};
    if (audit_->arbiter) results.arbiter = all.at(*audit_->arbiter).at(0);
    const Problem problem = judge_audit(*audit_, results, roster_, step_);
    if (problem.culprits.empty()) {
      link_.env().log.write(LogLevel::kWarning, problem.message);
    } else {
      link_.send()(to_master::Failure{problem});
    }
    return !problem.culprits.empty();
  });
  // That throws the job's failure.
  if (fails) link_.mailbox().await([](Rank& /*rank*/) { return false; });
  stopped_ = true;
}

}  // namespace stepwell
