#include "storage/run/log/verify_log.h"

#include <algorithm>

#include "base/error.h"
#include "storage/run/log/codec.h"
#include "storage/run/log/log_files.h"

namespace stepwell {
namespace {

class ChainCheck {
 public:
  ChainCheck(Store& store, const Env& env) : store_(store), env_(env) {}

  // False if the entry is absent.
  bool check(std::int64_t sequence) {
    const std::string key = entry_key(sequence);
    try {
      std::optional<std::string> text;
      const auto found = [&] { return (text = store_.read(key, kMaxEntryBytes)).has_value(); };
      if (!outwait_absence(store_, env_, found)) return false;
      follow(decode_entry(*text, store_.url(key)), sequence);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
      problems_.emplace_back(error.what());
    }
    return true;
  }

  void missing(std::int64_t first, std::int64_t last) {
    problems_.push_back(fmt::format(
        "{} is missing{}", store_.url(entry_key(first)),
        first == last ? "" : fmt::format(", and so are the {} entries after it", last - first)));
  }

  std::vector<std::string> take_problems() { return std::move(problems_); }

 private:
  void follow(const LogEntry& entry, std::int64_t sequence) {
    const auto refuse = [&](std::string_view why) {
      return make_error(ErrorCode::kDamaged, "{} {}", store_.url(entry_key(sequence)), why);
    };
    if (entry.record.sequence != sequence) {
      throw refuse(fmt::format("holds entry {}", entry.record.sequence));
    }
    if (run_id_.empty()) run_id_ = entry.run_id;
    if (entry.run_id != run_id_) throw refuse("belongs to another run");
    const bool chained = last_sound_ != sequence - 1 || entry.previous == checksum_;
    last_sound_ = sequence;
    checksum_ = entry.checksum;
    if (!chained) throw refuse("does not follow from the entry before it");
  }

  Store& store_;
  const Env& env_;
  std::string run_id_;
  std::int64_t last_sound_ = 0;
  std::string checksum_;
  std::vector<std::string> problems_;
};

}  // namespace

std::vector<std::string> verify_log(Store& store, const Env& env,
                                    const std::vector<std::int64_t>& needed) {
  const auto is_covered = [&](std::int64_t first, std::int64_t last) {
    const auto next_needed = std::ranges::lower_bound(needed, first);
    return next_needed != needed.end() && *next_needed > last;
  };
  ChainCheck chain(store, env);
  std::int64_t purged = 0;
  std::int64_t next = 1;
  for (const std::int64_t listed : list_entries(store, 0, 0)) {
    if (is_covered(next, listed - 1)) purged += listed - std::exchange(next, listed);
    // A listing can miss what is created while it is made.
    while (next <= listed && chain.check(next)) ++next;
    if (next > listed) continue;
    const bool present = next < listed && chain.check(listed);
    const std::int64_t last = present ? listed - 1 : listed;
    if (!is_covered(next, last)) chain.missing(next, last);
    next = listed + 1;
  }
  if (purged > 0) {
    env.log.warn(
        "the log of {} lacks {} of its older entries, as after a purge by age; later ones make up "
        "for them",
        store.url(""), purged);
  }
  return chain.take_problems();
}

}  // namespace stepwell
