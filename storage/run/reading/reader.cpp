// The public readers: Reading and Following on the real clock and stores.
#include <stepwell/reader.h>

#include "storage/run/reading/following.h"
#include "storage/run/reading/reading.h"

namespace stepwell {
namespace {

std::shared_ptr<RunView> view_of(const std::string& location, ReaderOptions options) {
  Env env = Env::system(options.log, options.interrupted);
  return std::make_shared<RunView>(location, std::move(options), std::move(env), open_store);
}

}  // namespace

class RunReader::Impl : public Reading {
  using Reading::Reading;
};

RunReader::RunReader(const std::string& location, ReaderOptions options)
    : impl_(std::make_unique<Impl>(view_of(location, std::move(options)))) {}
RunReader::~RunReader() = default;
RunReader::RunReader(RunReader&&) noexcept = default;
RunReader& RunReader::operator=(RunReader&&) noexcept = default;

std::vector<CheckpointInfo> RunReader::list(bool with_passed_over) {
  return impl_->list(with_passed_over);
}

Checkpoint RunReader::open(const std::string& which) { return impl_->open(which); }

RunStatus RunReader::status() { return impl_->status(); }

Verification RunReader::verify(const std::string& which) { return impl_->verify(which); }

Collection RunReader::collect(const CollectOptions& options) { return impl_->collect(options); }

class Follower::Impl : public Following {
  using Following::Following;
};

Follower::Follower(const std::string& location, FollowOptions options) {
  std::shared_ptr<RunView> view = view_of(location, options.reader);
  impl_ = std::make_unique<Impl>(std::move(view), std::move(options));
}
Follower::~Follower() = default;
Follower::Follower(Follower&&) noexcept = default;
Follower& Follower::operator=(Follower&&) noexcept = default;

std::optional<Checkpoint> Follower::next() { return impl_->next(); }

}  // namespace stepwell
