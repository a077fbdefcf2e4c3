#include "tools/doctor/store_checks.h"

#include <algorithm>
#include <future>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/log/log_files.h"

namespace stepwell {
namespace {

constexpr std::size_t kRacers = 8;
constexpr int kRaces = 8;

Error unsafe(std::string_view why) { return {ErrorCode::kUnsupported, std::string(why)}; }

Error ignores_precondition(std::string_view how) {
  return make_error(ErrorCode::kUnsupported,
                    "it ignores the precondition of create-if-absent ({}), so two jobs could "
                    "overwrite each other's checkpoints; upgrade the server or use another store",
                    how);
}

void expect_content(Store& store, const std::string& key, const std::optional<std::string>& wanted,
                    std::string_view after) {
  const std::optional<std::string> found = store.read(key, kKiB);
  const std::optional<std::uint64_t> size = store.size(key);
  if (found == wanted && size == (wanted ? std::optional(wanted->size()) : std::nullopt)) return;
  throw unsafe(fmt::format(
      "right after {}, {} {}; use a store that shows what has been written", after, store.url(key),
      !wanted ? "was there" : (found && size ? "had other content" : "was absent")));
}

void create_twice(Scratch& scratch) {
  const std::string key = scratch.key("twice");
  // "Exists" can only mean that a retry met its own first try.
  (void)scratch.store().create(key, "first");
  if (scratch.store().create(key, "second") == Store::Created::kYes) {
    throw ignores_precondition("a second create of one name succeeded");
  }
  if (scratch.store().read(key, kKiB) == "second") {
    throw ignores_precondition("a second create of one name changed its content");
  }
}

void race_threads(Scratch& scratch, const std::string& key) {
  std::vector<std::string> contents;
  std::vector<std::future<bool>> racers;
  {
    // If a thread cannot be made, the promise's end releases the others.
    std::promise<void> start;
    const std::shared_future<void> started = start.get_future().share();
    for (std::size_t racer = 0; racer < kRacers; ++racer) {
      contents.push_back(fmt::format("thread {}", racer));
      racers.push_back(std::async(std::launch::async, [&, started, content = contents.back()] {
        started.wait();
        return scratch.store().create(key, content) == Store::Created::kYes;
      }));
    }
    start.set_value();
  }
  std::vector<bool> told_yes;
  told_yes.reserve(racers.size());
  for (std::future<bool>& racer : racers) told_yes.push_back(racer.get());
  judge_race(scratch, key, contents, told_yes);
}

std::string test_create(Scratch& scratch) {
  create_twice(scratch);
  for (int race = 0; race < kRaces; ++race) {
    race_threads(scratch, scratch.key(fmt::format("threads-{}", race)));
  }
  return fmt::format("one winner in each of {} races between {} threads", kRaces, kRacers);
}

std::string test_read_after_write(Scratch& scratch) {
  Store& store = scratch.store();
  // Asked for first, as pollers do: a cache may remember the absence.
  const std::string fresh = scratch.key("fresh");
  expect_content(store, fresh, std::nullopt, "choosing a new name");
  (void)store.create(fresh, "new");
  expect_content(store, fresh, "new", "its creation");
  store.remove({fresh});
  expect_content(store, fresh, std::nullopt, "its deletion");

  const std::string counter = scratch.key("counter");
  store.put(counter, "1");
  expect_content(store, counter, "1", "its creation");
  store.put(counter, "22");
  expect_content(store, counter, "22", "its replacement");
  const Duration lag = store.absence_lag();
  return "new, replaced and deleted objects show at once" +
         (lag > Duration::zero() ? "; other hosts are given " + format_duration(lag) : "");
}

std::string test_listing(Scratch& scratch) {
  Store& store = scratch.store();
  const auto expect = [&](const ListOptions& options, std::string_view wanted,
                          std::string_view when) {
    std::vector<std::string> names;
    for (const ListItem& item : store.list(scratch.folder() + "/list", options)) {
      names.push_back(item.name + (item.is_folder ? "/" : ""));
    }
    if (join(names, " ") == wanted) return;
    throw unsafe(fmt::format(
        "a listing {} gave [{}] and not [{}], so a gap in a run's log could go unnoticed; use "
        "another store",
        when, join(names, " "), wanted));
  };
  expect({}, "", "of a new folder");
  for (const char* name : {"c", "a", "d/e", "b"}) {
    (void)store.create(scratch.key(fmt::format("list/{}", name)), name);
  }
  expect({}, "a b c d/", "right after writing");
  expect({.recursive = true}, "a b c d/e", "of all files");
  expect({.start_after = "a", .limit = 2}, "b c", "of two names after 'a'");
  store.remove({scratch.key("list/b")});
  expect({}, "a c d/", "right after deleting 'b'");
  return "new and deleted names show at once, in order, and from any name on";
}

}  // namespace

void judge_race(Scratch& scratch, const std::string& key, const std::vector<std::string>& contents,
                const std::vector<bool>& told_yes) {
  const auto winners = std::ranges::count(told_yes, true);
  if (winners > 1) {
    throw ignores_precondition(
        fmt::format("{} of {} racing writers each created one name", winners, contents.size()));
  }
  std::optional<std::string> found;
  (void)outwait_absence(scratch.store(), scratch.env(),
                        [&] { return (found = scratch.store().read(key, kKiB)).has_value(); });
  const auto writer =
      static_cast<std::size_t>(std::ranges::find(contents, found) - contents.begin());
  // A winner whose reply was lost is told that the name is taken.
  if (writer < contents.size() && (winners == 0 || told_yes[writer])) return;
  throw ignores_precondition("after a race, the object did not hold what the winner wrote");
}

Permissions check_permissions(Scratch& scratch, Findings& findings) {
  Store& store = scratch.store();
  const std::string marker = scratch.key(std::string(kMarkerName));
  const std::string doomed = scratch.key("to-delete");
  bool marked = false;
  const bool writes = findings.check("write", [&] {
    (void)store.create(marker, scratch.folder());
    marked = true;
    store.put(doomed, "x");
    return "allowed";
  });
  const std::optional<ErrorCode> failure = findings.diagnosis.failure;
  if (!writes && failure != ErrorCode::kDenied && failure != ErrorCode::kNoSpace) {
    return {.wrote = marked || failure != ErrorCode::kInvalid};
  }
  const bool reads = findings.check("read", [&] {
    return store.read(marker, kKiB) ? "allowed" : "allowed, judging by a name that is absent";
  });
  const bool lists = findings.check("list", [&] {
    (void)store.list(marked ? scratch.folder() : "", {.limit = 1});
    return "allowed";
  });
  if (!writes) {
    findings.add("delete", Findings::Outcome::kSkipped, "nothing could be written to try it on");
    return {.wrote = marked || failure == ErrorCode::kNoSpace};
  }
  const bool deletes = findings.check("delete", [&] {
    store.remove({doomed});
    return "allowed";
  });
  return {.wrote = true, .all = reads && lists && deletes};
}

void check_consistency(Scratch& scratch, Findings& findings) {
  findings.check("create-if-absent", [&] { return test_create(scratch); });
  findings.check("read-after-write", [&] { return test_read_after_write(scratch); });
  findings.check("listing", [&] { return test_listing(scratch); });
}

}  // namespace stepwell
