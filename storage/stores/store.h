#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "base/env.h"

namespace stepwell {

// Bytes that can be read at any offset, from several threads at once.
class ByteSource {
 public:
  virtual ~ByteSource() = default;
  [[nodiscard]] virtual std::uint64_t size() const = 0;

  // Fills all of `out`. Throws kNotFound if the object has vanished or shrunk since it was opened.
  virtual void read_at(std::uint64_t offset, MutableBytes out) const = 0;

  // All the bytes if they lie in memory, which spares a store the copy; otherwise null.
  [[nodiscard]] virtual const std::byte* data() const { return nullptr; }

  // The length of read that is most efficient; a multiple of 1 MiB.
  [[nodiscard]] virtual std::uint64_t preferred_read_size() const { return kMiB; }
};

class MemorySource final : public ByteSource {
 public:
  explicit MemorySource(Bytes bytes) : bytes_(bytes) {}
  [[nodiscard]] std::uint64_t size() const override { return bytes_.size(); }
  void read_at(std::uint64_t offset, MutableBytes out) const override;
  [[nodiscard]] const std::byte* data() const override { return bytes_.data(); }

 private:
  Bytes bytes_;
};

struct ListItem {
  std::string name;  // relative to the listed folder, with no slash at its end
  std::uint64_t size = 0;
  bool is_folder = false;
};

struct ListOptions {
  bool recursive = false;     // all files below, and no folders
  std::string start_after{};  // only names that sort after this one
  std::size_t limit = 0;      // 0 for all
};

// The objects under one location, by relative keys such as "log/000000000001.json". Thread-safe.
//
// A call that fails throws kStorage, kTimeout, kDenied or kNoSpace, or kInvalid for a location that
// can never work (no such bucket). A failure never means "absent", and a write that threw may have
// landed or may still land. On NFS an "absent" can be stale for up to `absence_lag`.
//
// A folder that has been used and is then moved or deleted is not made again: writes throw
// kNotFound.
class Store {
 public:
  enum class Created { kYes, kAlreadyExists };

  virtual ~Store() = default;

  // An absolute path or a URL; the location itself for an empty key.
  [[nodiscard]] virtual std::string url(std::string_view key) const = 0;

  // Whether `url` gives paths that this host can open.
  [[nodiscard]] virtual bool is_local() const = 0;

  // How long an object that another host made may still look absent here.
  [[nodiscard]] virtual Duration absence_lag() const { return Duration::zero(); }

  // How long an object that another host replaced may still show its old content here.
  [[nodiscard]] virtual Duration change_lag() const { return Duration::zero(); }

  // Makes a small object, whole or not at all, unless the key is taken. After kYes it is durable,
  // with the folders above it. kAlreadyExists can be an earlier try of this very call: read it.
  [[nodiscard]] virtual Created create(std::string_view key, std::string_view content) = 0;

  // Makes or replaces a small object that is safe to lose: not durable, and on a full disk a
  // reader may see it torn.
  virtual void put(std::string_view key, std::string_view content) = 0;

  // Like `put`, for an object of one writer that only grows: `content` begins with what it held.
  // A file grows in place, so that a reader which has it open sees the rest.
  virtual void extend(std::string_view key, std::string_view content) { put(key, content); }

  // Writes a large object under a key that nobody else writes, durably, with the folders above it.
  // After a failure, part of it may remain.
  virtual void write(std::string_view key, const ByteSource& source) = 0;

  // Text that changes whenever the object is written to. Nothing if it is absent, or if this store
  // cannot duplicate it.
  [[nodiscard]] virtual std::optional<std::string> version(std::string_view /*key*/) {
    return std::nullopt;
  }

  // As `write`, with the content of `from`, which the store need not be sent again. Either can then
  // be removed without the other, and the new one is as young as if it had been written. False if
  // `from` is absent.
  [[nodiscard]] virtual bool duplicate(std::string_view /*from*/, std::string_view /*key*/) {
    return false;
  }

  // Makes an object new in the eyes of whatever deletes by age, if this store can. That changes
  // its `version`. False if it is absent.
  [[nodiscard]] virtual bool touch(std::string_view key) { return size(key).has_value(); }

  // A whole object, or nothing if it is absent. Throws kDamaged if it is longer than `limit`.
  [[nodiscard]] virtual std::optional<std::string> read(std::string_view key,
                                                        std::uint64_t limit) = 0;

  // Null if the object is absent.
  [[nodiscard]] virtual std::unique_ptr<ByteSource> open(std::string_view key) = 0;

  [[nodiscard]] virtual std::optional<std::uint64_t> size(std::string_view key) = 0;

  // Sorted by name; empty for an absent folder. `folder` has no slash at its end.
  [[nodiscard]] virtual std::vector<ListItem> list(std::string_view folder,
                                                   const ListOptions& options) = 0;

  // Absent keys are no error.
  virtual void remove(const std::vector<std::string>& keys) = 0;

  // Removes what the store itself left under a folder that nobody needs any more: temporary files,
  // unfinished uploads and empty folders, that one included. Objects stay.
  virtual void tidy(std::string_view folder) = 0;

  // Removes the temporary files that killed writers left in `folder` itself. A live writer whose
  // file goes begins again.
  virtual void remove_temporaries(std::string_view /*folder*/) {}

  // Makes durable the names that others have created in `folder` and that are visible here.
  virtual void sync(std::string_view folder) = 0;
};

// `Store::read` by way of `Store::open`.
[[nodiscard]] std::optional<std::string> read_whole(Store& store, std::string_view key,
                                                    std::uint64_t limit);

// Whether `key` is names joined by single slashes, none of them "." or "..", with no control
// character or backslash. `check_key` throws kInvalid if not; `check_folder` also allows "".
[[nodiscard]] bool is_valid_key(std::string_view key);
void check_key(std::string_view key);
void check_folder(std::string_view folder);

// Opens a folder, file://, s3:// or gs:// location without touching it. Throws kInvalid for a
// Windows-style location or an unknown scheme.
[[nodiscard]] std::shared_ptr<Store> open_store(std::string_view location, const Env& env);

// Throws kUnsupported unless a second create of one key fails and leaves the first one's content.
void probe_store(Store& store, const Env& env);

}  // namespace stepwell
