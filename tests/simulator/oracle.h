#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tests/simulator/disk.h"

namespace stepwell::sim {

class World;

// Judges every change of the disk, and what jobs and readers are told. It reads the stored JSON by
// itself and uses nothing from storage/, so a mistake there cannot hide behind the same one here.
// A checkpoint is checked in full when it is published, and from then on at each change of a file.
class Oracle {
 public:
  Oracle(World& world, const Disk& disk) : world_(world), disk_(disk) {}

  // Called before the disk changes.
  void writing(const std::string& key, const std::string& content, const Process& author);
  void removing(const std::string& key, const Object& object, const Process& remover);

  // Called after it has.
  void power_was_lost();
  void purged(const std::string& key);

  // An elastic job, numbered from 1, has given a generation its token.
  void generation_was_formed(const std::string& owner, int job, std::int64_t generation);
  void generation_was_refused(const std::string& owner);

  void job_was_told_published(const std::string& id);
  void reader_was_told_retired(const std::string& id, const Process& reader, bool could_pin);
  void reader_listed(const std::set<std::string>& ids);

  [[nodiscard]] bool completed_at(std::int64_t step) const;
  [[nodiscard]] Instant newest_saved_at() const;
  [[nodiscard]] bool has_strays() const { return has_strays_; }
  [[nodiscard]] bool has_run() const { return !entries_.empty(); }

 private:
  struct Entry {
    std::string kind;
    std::string owner;
    std::string id;
    std::string pin;
    std::string evaluator;  // that scored, or that pinned in order to
    std::vector<std::string> retired;
    bool flag = false;  // a pin has lapsed, a job has completed, or a resume was a roll-back
    const Process* author = nullptr;
    std::size_t builds_on = 0;  // the entry before, or an earlier one if it has a summary
    Instant saved_at;           // of a checkpoint's manifest
  };

  struct State {
    std::string owner;
    bool finished = false;
    bool completed = false;
    std::string newest;
    std::set<std::string> live;
    std::map<std::string, std::string> pins;  // ids by token
  };

  struct Renewals {
    Duration timeout{0};
    Instant last;
    Duration longest_gap{0};
    const Process* holder = nullptr;
  };

  void logging(const std::string& key, std::string_view text, const Process& author);
  void check_entry(const Entry& entry, std::string_view text);
  void check_succession(const Entry& claim);
  void check_owner(const Entry& entry);
  void check_whole(const std::string& id, std::string_view manifest_hash);
  void check_retire(const std::string& id);
  void check_taking(const Entry& pin);
  void check_lapse(const std::string& token);
  void count(const Entry& entry);
  void apply(const Entry& entry);
  void renewed(const std::string& token);

  // The first entry after which `id` cannot be live, counted from 1.
  [[nodiscard]] std::optional<std::size_t> death_of(const std::string& id) const;
  [[nodiscard]] std::optional<std::size_t> find(std::string_view kind, const std::string& id) const;
  [[nodiscard]] bool is_durable(std::size_t sequence) const;

  World& world_;
  const Disk& disk_;
  std::vector<Entry> entries_;
  State state_;
  std::map<std::string, std::pair<int, std::int64_t>> generations_;  // job and number, by owner
  std::set<std::string> purged_;
  bool has_strays_ = false;
  std::map<std::string, Renewals> renewals_;  // by pin
};

}  // namespace stepwell::sim
