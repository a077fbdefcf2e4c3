#include "tools/doctor/doctor.h"

#include "base/error.h"
#include "base/text.h"
#include "tools/doctor/rank_checks.h"
#include "tools/doctor/store_checks.h"

namespace stepwell {
namespace {

// What other ranks allow rank 0 for its large objects.
constexpr std::uint64_t kSlowestBytesPerSecond = 256 * kKiB;

class Doctor {
 public:
  Doctor(const Group& group, const DoctorOptions& options)
      : group_(group),
        options_(options),
        leader_(group.rank() == 0),
        interruption_(options.interrupted),
        env_(Env::system({}, [this] { return interruption_.requested(); })) {}

  Checkup run(const std::string& location) {
    if (group_.size() > 1) ranks_.emplace(group_, env_, interruption_);
    try {
      examine(location);
      if (leader_) clean_up();
      const auto patience = std::chrono::seconds((options_.size + kGiB) / kSlowestBytesPerSecond);
      const std::optional<ErrorCode> failure = findings_.diagnosis.failure;
      const auto verdict =
          parse_integer(share(failure ? std::to_string(static_cast<int>(*failure)) : "",
                              "rank 0 to test the storage", patience));
      findings_.diagnosis.failure.reset();
      if (verdict) findings_.diagnosis.failure = static_cast<ErrorCode>(*verdict);
    } catch (...) {
      if (ranks_) ranks_->abandon();
      if (const std::optional<Error> left = remove_scratch()) env_.log.warn("{}", left->what());
      throw;
    }
    return std::move(findings_.diagnosis);
  }

 private:
  void examine(const std::string& location) {
    const std::string folder = share("stepwell-doctor-" + env_.random_hex(16), "rank 0 to begin");
    if (ranks_) ranks_->check_software(findings_);
    std::string why_not;
    try {
      scratch_.emplace(open_store(location, env_), env_, interruption_, folder);
      findings_.diagnosis.location = scratch_->store().url("");
    } catch (const Error& error) {
      if (!ranks_) throw;
      why_not = error.what();
      findings_.fail("location", error);
    }
    bool usable = false;
    if (leader_ && scratch_) {
      wrote_ = true;
      const Permissions permissions = check_permissions(*scratch_, findings_);
      wrote_ = permissions.wrote;
      usable = permissions.all;
    }
    if (!share(usable ? "usable" : "", "rank 0 to try the storage", RankChecks::kPatience)
             .empty()) {
      wrote_ = scratch_.has_value();
      if (ranks_) ranks_->check_storage(scratch_ ? &*scratch_ : nullptr, why_not, findings_);
      // From here on, rank 0 knows every name.
      wrote_ = leader_;
    }
    if (ranks_) ranks_->check_allreduce(findings_);
    if (!usable) {
      return findings_.add("other checks", Findings::Outcome::kSkipped,
                           "they need to write, read, list and delete");
    }
    check_consistency(*scratch_, findings_);
    check_speed(*scratch_, options_.size, findings_);
  }

  std::string share(const std::string& message, const std::string& what, Duration extra = {}) {
    return ranks_ ? ranks_->share(message, what, extra) : message;
  }

  void clean_up() {
    if (!wrote_) return;
    if (const std::optional<Error> left = remove_scratch())
      return findings_.fail("clean-up", *left);
    findings_.add("clean-up", Findings::Outcome::kOk, "all that was written is removed");
  }

  std::optional<Error> remove_scratch() {
    interruption_.begin_clean_up();
    if (!std::exchange(wrote_, false)) return std::nullopt;
    try {
      scratch_->remove();
      return std::nullopt;
    } catch (const Error& error) {
      return make_error(error.code(), "{} may be left behind; remove it yourself. The cause: {}",
                        scratch_->store().url(scratch_->folder()), error.what());
    }
  }

  const Group& group_;
  const DoctorOptions& options_;
  bool leader_;
  Interruption interruption_;
  Env env_;
  std::optional<RankChecks> ranks_;
  std::optional<Scratch> scratch_;
  bool wrote_ = false;  // whether this rank has anything to remove
  Findings findings_;
};

}  // namespace

Checkup diagnose(const std::string& location, const Group& group, const DoctorOptions& options) {
  return Doctor(group, options).run(location);
}

}  // namespace stepwell
