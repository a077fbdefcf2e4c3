#include "tests/simulator/faulty_store.h"

#include <algorithm>

#include "base/error.h"
#include "storage/run/log/log_files.h"

namespace stepwell::sim {
namespace {

using Content = std::shared_ptr<const std::string>;

struct Write {
  enum class Kind { kCreate, kPut, kLarge, kRemove };

  Kind kind = Kind::kCreate;
  std::string key;
  Content content{};
  std::uint64_t size = 0;
};

// Does to the disk what a write asks, and no sync. False if a create finds its key taken.
bool land(World& world, const Process& author, const Write& write) {
  auto found = world.disk.find(write.key);
  const bool exists = found != world.disk.end();
  if (write.kind == Write::Kind::kRemove) {
    if (!exists) return true;
    world.trace("removes {}", write.key);
    world.oracle.removing(write.key, found->second, author);
    Disk::node_type removed = world.disk.extract(found);
    if (world.climate.local) world.unsynced_removals.push_back(std::move(removed));
    return true;
  }
  if (exists && write.kind == Write::Kind::kCreate) return false;
  if (exists && write.size == found->second.size && *write.content == *found->second.content) {
    return true;
  }
  const std::string_view text = *write.content;
  world.trace("writes {} {}", write.key,
              text.substr(0, write.key.starts_with("log/") ? text.size() - 1 : 0));
  world.oracle.writing(write.key, *write.content, author);
  Object& object = exists ? found->second : world.disk[write.key];
  object.content = write.content;
  object.size = write.size;
  object.author = &author;
  object.touched_at = world.now();
  object.durable = !world.climate.local;
  for (int host = 0; !exists && host < kHosts; ++host) {
    if (host == author.host || world.calm() || world.random.one_in(2)) continue;
    object.visible_at[static_cast<std::size_t>(host)] =
        world.now() + world.random.up_to(world.climate.absence_lag);
  }
  return true;
}

class FaultyStore final : public Store {
 public:
  FaultyStore(World& world, Process& process) : world_(world), process_(process) {}

  [[nodiscard]] std::string url(std::string_view key) const override {
    return fmt::format("{}{}{}", kLocation, key.empty() ? "" : "/", key);
  }
  [[nodiscard]] bool is_local() const override { return world_.climate.local; }
  [[nodiscard]] Duration absence_lag() const override { return world_.climate.absence_lag; }

  [[nodiscard]] Created create(std::string_view key, std::string_view content) override {
    return store(Write::Kind::kCreate, key, content) ? Created::kYes : Created::kAlreadyExists;
  }

  void put(std::string_view key, std::string_view content) override {
    store(Write::Kind::kPut, key, content);
  }

  void write(std::string_view key, const ByteSource& source) override {
    std::string content(source.size(), '\0');
    source.read_at(0, std::as_writable_bytes(std::span(content)));
    store(Write::Kind::kLarge, key, content);
  }

  [[nodiscard]] std::optional<std::string> read(std::string_view key,
                                                std::uint64_t /*limit*/) override {
    const Object* object = look_up(key);
    return object != nullptr ? std::optional(*object->content) : std::nullopt;
  }

  [[nodiscard]] std::unique_ptr<ByteSource> open(std::string_view key) override {
    const Object* object = look_up(key);
    return object != nullptr ? std::make_unique<Source>(*this, key, object->size) : nullptr;
  }

  [[nodiscard]] std::optional<std::uint64_t> size(std::string_view key) override {
    const Object* object = look_up(key);
    return object != nullptr ? std::optional(object->size) : std::nullopt;
  }

  [[nodiscard]] bool touch(std::string_view key) override {
    Object* object = look_up(key);
    if (object != nullptr && is_local()) object->touched_at = world_.now();
    return object != nullptr;
  }

  [[nodiscard]] std::vector<ListItem> list(std::string_view folder,
                                           const ListOptions& options) override {
    ask(folder);
    std::vector<ListItem> items;
    const std::string prefix = folder.empty() ? "" : std::string(folder) + '/';
    for (auto next = world_.disk.upper_bound(prefix + options.start_after);
         next != world_.disk.end() && next->first.starts_with(prefix); ++next) {
      if (!visible(next->second)) continue;
      std::string_view name = std::string_view(next->first).substr(prefix.size());
      const std::size_t slash = options.recursive ? std::string_view::npos : name.find('/');
      name = name.substr(0, slash);
      if (!items.empty() && items.back().name == name) continue;
      items.push_back({std::string(name), next->second.size, slash != std::string_view::npos});
      if (items.size() == options.limit) break;
    }
    return items;
  }

  void remove(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) perform({Write::Kind::kRemove, key});
  }

  void tidy(std::string_view folder) override { ask(folder); }

  void sync(std::string_view folder) override {
    if (!is_local()) return;
    ask(folder);
    require_rights();
    const std::string prefix = std::string(folder) + '/';
    for (auto next = world_.disk.lower_bound(prefix);
         next != world_.disk.end() && next->first.starts_with(prefix); ++next) {
      Object& object = next->second;
      if (object.durable || !visible(object)) continue;
      object.durable = next->first.find('/', prefix.size()) == std::string::npos;
    }
  }

 private:
  class Source final : public ByteSource {
   public:
    Source(FaultyStore& store, std::string_view key, std::uint64_t size)
        : store_(store), key_(key), size_(size) {}

    [[nodiscard]] std::uint64_t size() const override { return size_; }

    void read_at(std::uint64_t offset, MutableBytes out) const override {
      const Object* object = store_.look_up(key_);
      if (object == nullptr || object->size < offset + out.size()) {
        throw make_error(ErrorCode::kNotFound, "{} has vanished", key_);
      }
      MemorySource(bytes_of(*object->content)).read_at(offset, out);
    }

   private:
    FaultyStore& store_;
    std::string key_;
    std::uint64_t size_;
  };

  [[nodiscard]] bool visible(const Object& object) const {
    if (world_.now() >= object.visible_at[static_cast<std::size_t>(process_.host)]) return true;
    world_.count("stale answers");
    return false;
  }

  // Time passes, in which others can do anything.
  void travel() {
    world_.scheduler.throw_if_dead();
    Duration time = world_.random.up_to(world_.climate.unit / 6);
    if (world_.strikes(world_.climate.stalls)) {
      time = world_.long_time();
      world_.trace("stalls for {}", format_duration(time));
      world_.count("stalls");
    }
    if (world_.strikes(world_.climate.freezes)) world_.freeze(process_, world_.long_time());
    world_.scheduler.sleep(time);
  }

  void ask(std::string_view key) {
    travel();
    if (world_.strikes(world_.climate.failed_reads)) refuse("reads that failed", key);
  }

  Object* look_up(std::string_view key) {
    ask(key);
    const auto found = world_.disk.find(key);
    const bool seen = found != world_.disk.end() && visible(found->second);
    world_.trace("{} {}", seen ? "reads" : "does not find", key);
    return seen ? &found->second : nullptr;
  }

  void require_rights() const {
    if (process_.may_write) return;
    world_.count("writes that were denied");
    throw Error(ErrorCode::kDenied, "read-only");
  }

  [[noreturn]] void refuse(std::string_view fault, std::string_view key) {
    world_.trace("fault at {}: {}", key, fault);
    world_.count(fault);
    throw make_error(world_.random.pick({ErrorCode::kStorage, ErrorCode::kTimeout}), "{}: {}", key,
                     fault);
  }

  bool store(Write::Kind kind, std::string_view key, std::string_view content) {
    check_key(key);
    return perform({kind, std::string(key),
                    std::make_shared<std::string>(key == kReserveKey ? "" : content),
                    content.size()});
  }

  bool perform(const Write& write) {
    const bool syncs = write.kind == Write::Kind::kCreate || write.kind == Write::Kind::kLarge;
    // Most writes are heartbeats, and should not draw most of the faults.
    const int rarity = write.key.starts_with("live/") ? 6 : 1;
    const auto strikes = [&](int one_in) { return world_.strikes(one_in * rarity); };
    travel();
    require_rights();
    require_space(write);
    maybe_crash(rarity, "crashes before a write");
    if (strikes(world_.climate.failed_writes)) fail_to_write(write);

    const bool landed = land(world_, process_, write);
    maybe_crash(rarity, "crashes before a sync");
    if (!landed || !syncs) return landed;
    if (strikes(2 * world_.climate.failed_writes)) {
      world_.count("writes that landed twice");
      land_later(write);
      // The client has sent it again, and the second copy has met the first.
      if (write.kind == Write::Kind::kCreate) return false;
    }
    travel();
    sync_folder_of(write.key);
    maybe_crash(rarity, "crashes after a write");
    return true;
  }

  void sync_folder_of(const std::string& key) {
    const auto found = world_.disk.find(key);
    if (found != world_.disk.end()) found->second.durable = true;
  }

  // On a full disk, small files fit only into the space that the reserve has given up.
  void require_space(const Write& write) const {
    if (world_.now() >= world_.disk_full_until || write.kind == Write::Kind::kRemove) return;
    const bool large = write.kind == Write::Kind::kLarge || write.key == kReserveKey;
    if (!large && !world_.disk.contains(kReserveKey)) return;
    world_.count("writes to a full disk");
    throw Error(ErrorCode::kNoSpace, "the disk is full");
  }

  void maybe_crash(int rarity, std::string_view moment) {
    if (world_.strikes(3 * rarity * world_.climate.power_losses)) {
      world_.lose_power();
    } else if (world_.strikes(3 * rarity * world_.climate.crashes)) {
      world_.trace("fault: {}", moment);
      world_.count(moment);
      world_.scheduler.kill(process_);
    }
    world_.scheduler.throw_if_dead();
  }

  [[noreturn]] void fail_to_write(Write write) {
    const int way = world_.random.between(1, 4);
    if (way == 1) {
      land(world_, process_, write);
      refuse("writes that failed but landed", write.key);
    }
    if (way == 2) {
      land_later(write);
      refuse("writes that landed late", write.key);
    }
    if (way == 3 && write.kind == Write::Kind::kLarge) {
      write.size /= 2;
      write.content = std::make_shared<std::string>(*write.content, 0, write.size);
      land(world_, process_, write);
      refuse("writes that were torn", write.key);
    }
    refuse("writes that failed", write.key);
  }

  // Even if the process is dead by then.
  void land_later(const Write& write) {
    world_.scheduler.after(world_.long_time(), nullptr,
                           [&world = world_, &author = process_, write, era = world_.power_losses] {
                             if (era == world.power_losses) land(world, author, write);
                           });
  }

  World& world_;
  Process& process_;
};

}  // namespace

std::shared_ptr<Store> open_faulty_store(World& world, Process& process) {
  return std::make_shared<FaultyStore>(world, process);
}

}  // namespace stepwell::sim
