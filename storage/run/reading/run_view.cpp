#include "storage/run/reading/run_view.h"

#include "base/error.h"
#include "base/text.h"
#include "storage/run/log/log_files.h"
#include "storage/run/ownership/claim.h"
#include "storage/run/ownership/heartbeat.h"
#include "storage/run/retention/pin.h"

namespace stepwell {
namespace {

constexpr std::size_t kMaxNameBytes = 200;
constexpr std::size_t kMaxMetrics = 10'000;

bool is_plain_name(const std::string& name) {
  return !name.empty() && name.size() <= kMaxNameBytes && printable(name) == name &&
         name.find('\n') == std::string::npos;
}

// No rights, a damaged log or one from a newer stepwell: the run can be read, and no retry helps.
bool bars_writing(ErrorCode code) {
  return code == ErrorCode::kDenied || code == ErrorCode::kDamaged ||
         code == ErrorCode::kUnsupported;
}

ReaderOptions checked(ReaderOptions options) {
  if (!options.name.empty() && !is_plain_name(options.name)) {
    throw make_error(ErrorCode::kInvalid,
                     "an evaluator's name must be UTF-8 text of at most {} bytes with no control "
                     "characters",
                     kMaxNameBytes);
  }
  if (options.pin_timeout <= Duration::zero()) {
    throw Error(ErrorCode::kInvalid, "a pin's timeout must be more than 0");
  }
  return options;
}

}  // namespace

Lease::Lease(std::shared_ptr<RunView> view, std::string token)
    : view_(std::move(view)), token_(std::move(token)) {}

Lease::~Lease() {
  if (view_) view_->unpin(token_);
}

Lease& Lease::operator=(Lease&& other) noexcept {
  std::swap(view_, other.view_);
  std::swap(token_, other.token_);
  return *this;
}

RunView::RunView(const std::string& location, ReaderOptions options, Env env, OpenStore open)
    : options_(checked(std::move(options))),
      env_(std::move(env)),
      open_(std::move(open)),
      store_(open_(location, env_)),
      process_(this_process()),
      log_(store_, env_) {}

std::shared_ptr<RunView> RunView::reopened() const {
  return std::make_shared<RunView>(store_->url(""), options_, env_, open_);
}

std::shared_ptr<Store> RunView::open_other(std::string_view location) const {
  return open_(location, env_);
}

Duration RunView::poll_interval() const {
  return std::chrono::milliseconds(store_->is_local() ? 20 : 1000);
}

void RunView::refresh() {
  const std::lock_guard lock(mutex_);
  const RunState& state = log_.refresh();
  const std::optional<Error> damage = log_.damage();
  if (!damage || !state.claim) return;
  warn_once(
      fmt::format("reading the run as it was at log entry {}: {}", state.sequence, damage->what()));
}

Lease RunView::pin(const CheckpointId& id) {
  const std::lock_guard lock(mutex_);
  const std::string reader = reader_name();
  entry::Pin pin;
  if (!try_write([&] { pin = take_pin(*store_, log_, env_, id, reader, options_.pin_timeout); })) {
    return {};
  }
  return keep_alive(pin);
}

std::optional<Lease> RunView::pin_to_score(const CheckpointId& id, const std::string& lapsed) {
  const std::lock_guard lock(mutex_);
  std::optional<entry::Pin> pin;
  const bool writable = try_write([&] {
    if (!lapsed.empty()) release_pin(*store_, log_, lapsed, true);
    pin = take_pin_to_score(*store_, log_, env_,
                            {"", id, reader_name(), options_.pin_timeout, name(), process_});
  });
  if (!writable) return Lease();
  return pin ? std::optional(keep_alive(*pin)) : std::nullopt;
}

std::string RunView::reader_name() const {
  return name().empty() ? process_.str() : fmt::format("{} ({})", name(), process_.str());
}

Lease RunView::keep_alive(const entry::Pin& pin) {
  if (!keeper_) {
    // A store of its own, so that the caller's `interrupted` is never asked from that thread.
    std::shared_ptr<Store> store = open_(store_->url(""), Env::system(options_.log));
    // Having seen the run's folder, it will not make it again after a move.
    if (store->is_local()) (void)store->size(entry_key(log_.state().sequence));
    keeper_ = std::make_unique<PinKeeper>(std::move(store), env_.log,
                                          beat_interval(*store_, pin.timeout));
  }
  keeper_->hold(pin.pin);
  return {shared_from_this(), pin.pin};
}

void RunView::unpin(const std::string& token) noexcept {
  try {
    const std::lock_guard lock(mutex_);
    keeper_->drop(token);
    release_pin(*store_, log_, token);
  } catch (...) {
    const Error error = current_error();
    if (error.code() == ErrorCode::kNotFound || error.code() == ErrorCode::kInterrupted) return;
    env_.log.warn("cannot release a pin, so it is left to lapse: {}", error.what());
  }
}

void RunView::record_score(const CheckpointId& id, const Metrics& score) {
  if (score.size() > kMaxMetrics) {
    throw make_error(ErrorCode::kInvalid, "a score has {} metrics; the limit is {}", score.size(),
                     kMaxMetrics);
  }
  for (const auto& [metric, value] : score) {
    if (is_utf8(metric)) continue;
    throw make_error(ErrorCode::kInvalid, "the metric name '{}' is not UTF-8", printable(metric));
  }
  const std::lock_guard lock(mutex_);
  try {
    if (!read_only_) {
      log_.append(entry::Score{name(), id, score});
      if (!score.empty()) plot_scores();
      return;
    }
  } catch (const Error& error) {
    // A score that is lost for a reason that may pass is the caller's to hear about.
    if (!bars_writing(error.code())) throw;
  }
  warn_once(fmt::format("the scores of {} are not recorded, as it cannot write to {}", name(),
                        store_->url("")));
}

// The score is in the log, so the next call makes up for a failure here.
void RunView::plot_scores() try {
  if (!curves_) curves_.emplace(store_, env_, score_folder(name()));
  curves_->update(log_);
} catch (const Error& error) {
  if (error.code() == ErrorCode::kInterrupted) return;
  warn_once(fmt::format("the scores of {} are recorded, but cannot be written for TensorBoard: {}",
                        name(), error.what()));
}

bool RunView::register_evaluator(bool latest_only) {
  const std::lock_guard lock(mutex_);
  return try_write([&] {
    log_.append([&](const RunState& state) -> std::optional<entry::Change> {
      const auto known = state.registered.find(name());
      if (known != state.registered.end() && known->second == latest_only) return std::nullopt;
      return entry::Register{name(), latest_only};
    });
  });
}

bool RunView::try_write(const std::function<void()>& write) {
  if (read_only_) return false;
  try {
    write();
    write_failing_ = false;
    return true;
  } catch (const Error& error) {
    const ErrorCode code = error.code();
    if (!bars_writing(code) && code != ErrorCode::kNoSpace) throw;
    read_only_ = code == ErrorCode::kDenied;
    // `refresh` has spoken of damage already.
    if (!std::exchange(write_failing_, true) && code != ErrorCode::kDamaged) {
      env_.log.warn("reading without pins, so a checkpoint may be retired while in use: {}",
                    error.what());
    }
    return false;
  }
}

void RunView::warn_once(const std::string& message) {
  if (said_.insert(message).second) env_.log.write(LogLevel::kWarning, message);
}

CheckpointInfo info_of(const Store& store, const CheckpointRecord& checkpoint,
                       const CheckpointRecord* best) {
  const entry::Publish& published = checkpoint.published;
  return {published.id.str(),    published.id.step,  store.url(published.id.folder()),
          published.bytes,       published.ranks,    published.writer,
          checkpoint.metrics(),  checkpoint.unix_ms, &checkpoint == best,
          checkpoint.passed_over};
}

}  // namespace stepwell
