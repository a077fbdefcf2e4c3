#include "storage/run/retention/sweeper.h"

#include <algorithm>

#include "storage/run/checkpoint/manifest.h"

namespace stepwell {
namespace {

std::int64_t shared_files(const RunState& state, const CheckpointId& id) {
  const std::string folder = id.folder();
  // '0' is the character after '/'.
  return std::distance(state.used_files.lower_bound(folder + '/'),
                       state.used_files.lower_bound(folder + '0'));
}

// The token in a name such as "pin-TOKEN.json", or nothing.
std::optional<std::string> token_in(std::string_view name, std::string_view prefix) {
  constexpr std::string_view kSuffix = ".json";
  if (!name.starts_with(prefix) || !name.ends_with(kSuffix)) return std::nullopt;
  name.remove_prefix(prefix.size());
  name.remove_suffix(kSuffix.size());
  if (name.empty() || name.find_first_not_of("0123456789abcdef") != std::string_view::npos) {
    return std::nullopt;
  }
  return std::string(name);
}

// A pin is logged before its counter is first written, so the listing must be older than the state.
std::vector<std::string> stale_counters(const std::vector<ListItem>& listing,
                                        const RunState& state) {
  std::vector<std::string> keys;
  for (const ListItem& item : listing) {
    const auto owner = token_in(item.name, item.name.starts_with("stacks-") ? "stacks-" : "owner-");
    const auto pin = token_in(item.name, "pin-");
    if ((owner && state.former_owners.contains(*owner)) || (pin && !state.pins.contains(*pin))) {
      keys.push_back("live/" + item.name);
    }
  }
  return keys;
}

}  // namespace

Sweeper::Sweeper(std::shared_ptr<Store> store, Env env)
    : store_(std::move(store)), env_(std::move(env)) {}

void Sweeper::scan(RunLog& log, bool dry_run) {
  const std::vector<ListItem> folders = store_->list("steps", {});
  const std::vector<ListItem> counters = store_->list("live", {});
  const RunState& state = log.refresh();
  log.require_writable();
  for (const ListItem& item : folders) {
    const auto id = CheckpointId::parse(item.name);
    if (!item.is_folder || !id || !state.is_dead(*id)) continue;
    const auto before = cleared_.find(item.name);
    if (before == cleared_.end() || before->second != shared_files(state, *id)) add(*id);
  }
  if (!dry_run && !std::exchange(removed_temporaries_, true)) {
    for (const char* folder : {"log", "live", "jobs"}) store_->remove_temporaries(folder);
  }
  const std::vector<std::string> stale = stale_counters(counters, state);
  if (dry_run || stale.empty()) return;
  log.confirm_head();
  store_->remove(stale);
}

void Sweeper::add(const CheckpointId& id) { dead_.try_emplace(id.str(), Folder{id, std::nullopt}); }

std::optional<Duration> Sweeper::sweep(const RunState& state, const MayDelete& may_delete,
                                       bool dry_run, Collection& done) {
  std::optional<Duration> wait;
  std::optional<Error> failure;
  for (auto next = dead_.begin(); next != dead_.end();) {
    Folder& folder = next->second;
    bool finished = false;
    try {
      finished = (!folder.due || env_.clock->now() >= *folder.due) &&
                 clear(folder, state, may_delete, dry_run, done);
    } catch (const Error& error) {
      // One folder that belongs to another user must not keep the disk full.
      if (error.code() != ErrorCode::kDenied) throw;
      failure = error;
    }
    if (!finished && folder.due) wait = std::max(wait, {*folder.due - env_.clock->now()});
    next = finished ? dead_.erase(next) : std::next(next);
  }
  if (failure) throw Error(*failure);
  return wait;
}

bool Sweeper::clear(Folder& folder, const RunState& state, const MayDelete& may_delete,
                    bool dry_run, Collection& done) {
  const std::string path = folder.id.folder();
  const std::int64_t shared = shared_files(state, folder.id);
  std::vector<std::string> keys;
  std::uint64_t bytes = 0;
  bool sealed = false;
  bool stays = false;
  for (const ListItem& item : store_->list(path, {true, "", 0})) {
    std::string key = path + '/' + item.name;
    const bool ours = is_checkpoint_file(item.name) || state.side_files.contains(item.name);
    if (!ours || state.used_files.contains(key)) {
      stays = true;
      continue;
    }
    bytes += item.size;
    if (item.name == kManifestName) {
      sealed = true;
    } else {
      keys.push_back(std::move(key));
    }
  }
  const Duration grace = state.claim->keep.grace;
  if (sealed && !folder.due && grace > Duration::zero() && !dry_run) {
    folder.due = env_.clock->now() + grace;
    return false;
  }
  if (!may_delete(sealed)) return true;
  if (!dry_run) {
    // The manifest goes first, so that a folder with one is never a torso.
    if (sealed) store_->remove({path + '/' + std::string(kManifestName)});
    if (!keys.empty()) store_->remove(keys);
    store_->tidy(path);
    if (stays) cleared_[folder.id.str()] = shared;
  }
  if (sealed || !keys.empty()) done.deleted.push_back(folder.id.str());
  done.bytes_freed += bytes;
  return true;
}

}  // namespace stepwell
