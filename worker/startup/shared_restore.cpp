#include "worker/startup/shared_restore.h"

#include <cstring>
#include <unordered_map>

#include "base/error.h"
#include "storage/run/reading/read_targets.h"
#include "worker/control/collective.h"

namespace stepwell {
namespace {

constexpr char kNotShared = '-';
constexpr char kFetched = 'y';
constexpr std::uint64_t kLargestBroadcast = 64 * kMiB;

}  // namespace

// While `together` is set, every rank opens and reads the same things in the same order.
class SharedRestore::BroadcastStore final : public Store {
 public:
  BroadcastStore(RankLink& link, Communicator& group, std::shared_ptr<Store> store)
      : link_(link), group_(group), store_(std::move(store)) {}

  bool together = false;

  std::unique_ptr<ByteSource> open(std::string_view key) override {
    if (!together) return store_->open(key);
    std::unique_ptr<ByteSource> source;
    const std::string size = from_first([&] {
      source = store_->open(key);
      return source ? std::to_string(source->size()) : "";
    });
    if (size.empty()) return nullptr;
    return std::make_unique<Source>(*this, std::move(source), std::stoull(size));
  }

  [[nodiscard]] Duration absence_lag() const override {
    return together ? Duration::zero() : store_->absence_lag();
  }
  [[nodiscard]] std::string url(std::string_view key) const override { return store_->url(key); }
  [[nodiscard]] bool is_local() const override { return store_->is_local(); }
  std::optional<std::string> read(std::string_view key, std::uint64_t limit) override {
    return store_->read(key, limit);
  }
  std::optional<std::uint64_t> size(std::string_view key) override { return store_->size(key); }

  // A restore needs no more.
  Created create(std::string_view /*key*/, std::string_view /*content*/) override { refuse(); }
  void put(std::string_view /*key*/, std::string_view /*content*/) override { refuse(); }
  void write(std::string_view /*key*/, const ByteSource& /*source*/) override { refuse(); }
  std::vector<ListItem> list(std::string_view /*folder*/, const ListOptions& /*how*/) override {
    refuse();
  }
  void remove(const std::vector<std::string>& /*keys*/) override { refuse(); }
  void tidy(std::string_view /*folder*/) override { refuse(); }
  void sync(std::string_view /*folder*/) override { refuse(); }

 private:
  class Source final : public ByteSource {
   public:
    Source(BroadcastStore& store, std::unique_ptr<ByteSource> source, std::uint64_t size)
        : store_(store), source_(std::move(source)), size_(size) {}

    [[nodiscard]] std::uint64_t size() const override { return size_; }
    [[nodiscard]] std::uint64_t preferred_read_size() const override { return kLargestBroadcast; }

    void read_at(std::uint64_t offset, MutableBytes out) const override {
      const std::string bytes = store_.from_first([&] {
        std::string fetched;
        fetched.reserve(out.size() + 1);  // and the verdict
        fetched.resize(out.size());
        source_->read_at(offset, std::as_writable_bytes(std::span(fetched)));
        return fetched;
      });
      STEPWELL_CHECK(bytes.size() == out.size());
      std::memcpy(out.data(), bytes.data(), out.size());
    }

   private:
    BroadcastStore& store_;
    std::unique_ptr<ByteSource> source_;  // on rank 0
    std::uint64_t size_;
  };

  [[noreturn]] static void refuse() {
    throw Error(ErrorCode::kUnsupported, "a restore only reads files");
  }

  // What `fetch` returns or throws on rank 0. The message's last byte tells which.
  std::string from_first(const std::function<std::string()>& fetch) {
    std::string message;
    try {
      if (link_.rank() == 0) message = fetch() + kFetched;
    } catch (const Error& error) {
      message = error.what() + std::string(1, static_cast<char>(error.code()));
    }
    without_blame(link_, "restoring", [&] { group_.broadcast(message, poll_of(link_)); });
    const char verdict = message.back();
    message.pop_back();
    if (verdict != kFetched) throw JobError({static_cast<ErrorCode>(verdict), message});
    return message;
  }

  RankLink& link_;
  Communicator& group_;
  std::shared_ptr<Store> store_;
};

SharedRestore::SharedRestore(RankLink& link, Communicator& group, std::shared_ptr<Store> store,
                             bool shared)
    : link_(link),
      store_(std::make_shared<BroadcastStore>(link, group, std::move(store))),
      must_agree_(shared && link.size() > 1) {}

std::shared_ptr<Store> SharedRestore::store() const { return store_; }

std::string SharedRestore::agree(std::string proposal) {
  if (!std::exchange(must_agree_, false)) return {};
  return link_.round("restoring", std::move(proposal), [](const std::vector<std::string>& all) {
    std::string agreed = all.front();
    for (const std::string& other : all) {
      if (other.size() != agreed.size()) return std::string();
      for (std::size_t i = 0; i < other.size(); ++i) {
        if (other[i] != agreed[i]) agreed[i] = kNotShared;
      }
    }
    return agreed;
  });
}

void SharedRestore::read(CheckpointReader& reader, const std::vector<TensorTarget>& targets,
                         GpuStream stream) {
  if (!must_agree_) return read_targets(reader, targets, stream);
  const std::vector<TensorEntry>& stored = reader.manifest().tensors;
  std::unordered_map<const TensorSpec*, const TensorTarget*> whole;
  std::vector<TensorTarget> own;
  for (const TensorTarget& target : targets) {
    const bool replicated = target.start.empty() && !target.rank;
    if (!replicated || !whole.emplace(reader.find(target.name), &target).second) {
      own.push_back(target);
    }
  }
  // A GPU is filled in chunks, which changes the order of reads.
  std::string proposal(stored.size(), kNotShared);
  for (std::size_t i = 0; i < stored.size(); ++i) {
    const auto found = whole.find(&stored[i].spec);
    if (found != whole.end()) proposal[i] = found->second->into.device.is_gpu() ? 'g' : 'c';
  }
  const std::string agreed = agree(proposal);

  std::vector<TensorTarget> shared;
  for (std::size_t i = 0; i < stored.size(); ++i) {
    if (proposal[i] == kNotShared) continue;
    (agreed.empty() || agreed[i] == kNotShared ? own : shared).push_back(*whole[&stored[i].spec]);
  }
  store_->together = true;
  read_targets(reader, shared, stream);
  store_->together = false;
  read_targets(reader, own, stream);
}

}  // namespace stepwell
