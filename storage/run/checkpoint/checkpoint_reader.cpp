#include "storage/run/checkpoint/checkpoint_reader.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checkpoint/block_sweep.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checkpoint/piece_copy.h"
#include "storage/run/checkpoint/rank_tables.h"
#include "storage/run/checkpoint/safetensors.h"
#include "storage/run/checkpoint/verified_file.h"

namespace stepwell {
namespace {

constexpr int kShared = -1;

using CopiesByFile = std::map<std::size_t, std::vector<PieceCopy>>;

void check_manifest_hash(const Store& store, const std::string& key, std::string_view text,
                         const std::string& expected) {
  if (expected.empty() || hash_text(text).tagged() == expected) return;
  const std::string algorithm = expected.substr(0, expected.find(':'));
  if (algorithm != kHashAlgorithm && algorithm != expected) {
    throw make_error(ErrorCode::kUnsupported,
                     "the log checks {} with the hash '{}', which stepwell {} does not know; "
                     "upgrade stepwell",
                     store.url(key), printable(algorithm), version());
  }
  throw damaged_file(store, key, "is altered: it fails the hash that the run's log records");
}

}  // namespace

class CheckpointReader::Impl {
 public:
  Impl(std::shared_ptr<Store> store, const Env& env, const CheckpointId& id,
       const std::string& hash, std::optional<ForRank> only)
      : store_(std::move(store)), wait_(*store_, env), checks_tilings_(!only) {
    const std::string key = fmt::format("{}/{}", id.folder(), kManifestName);
    std::optional<std::string> found;
    if (!wait_.until(key,
                     [&] { return (found = store_->read(key, kMaxManifestSize)).has_value(); })) {
      throw damaged_file(*store_, key, "is missing");
    }
    text_ = std::move(*found);
    check_manifest_hash(*store_, key, text_, hash);
    manifest_ = decode_manifest(text_, store_->url(key), [&](const FileEntry& table) {
      const VerifiedFile source(store_, wait_, table);
      std::string content(table.size, '\0');
      source.read_at(0, std::as_writable_bytes(std::span(content)));
      return content;
    });
    if (manifest_.id != id) {
      throw damaged_file(*store_, key, "belongs to checkpoint " + manifest_.id.str());
    }
    if (!manifest_.rank_tables.empty()) read_rank_tables(*env.clock, only);
    add_names(manifest_.tensors);
  }

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const std::string& text() const { return text_; }

  [[nodiscard]] const TensorEntry* find(std::string_view name, std::optional<int> rank) {
    if (rank && (*rank < 0 || *rank >= manifest_.ranks)) return nullptr;
    if (rank && tables_ && !named_ranks_.contains(*rank)) {
      add_names(tables_->of_rank(*rank).per_rank_values);
      named_ranks_.insert(*rank);
    }
    const auto found = by_name_.find({name, rank.value_or(kShared)});
    return found == by_name_.end() ? nullptr : found->second;
  }

  void read(const std::vector<TensorTarget>& targets) {
    CopiesByFile copies;
    for (const TensorTarget& target : targets) {
      const TensorEntry& tensor = tensor_for(target);
      plan(tensor, destination_of(tensor.spec, target), copies);
    }
    carry_out(copies);
  }

  void check(const std::vector<TensorTarget>& targets) {
    for (const TensorTarget& target : targets)
      (void)destination_of(tensor_for(target).spec, target);
  }

  void read_stretches(const std::vector<Stretch>& stretches) {
    CopiesByFile copies;
    for (const auto& [target, offset, into] : stretches) {
      const TensorEntry& tensor = tensor_for(*target);
      ReadDestination whole = destination_of(tensor.spec, *target);
      STEPWELL_CHECK(offset + into.size() <= whole.memory.size());
      plan(tensor, {std::move(whole.box), offset, into}, copies);
    }
    carry_out(copies);
  }

  void read_bytes(const std::vector<ByteTarget>& targets) {
    CopiesByFile copies;
    for (const ByteTarget& target : targets) {
      const TensorEntry& tensor = manifest_.tensors.at(target.tensor);
      const Shape& shape = tensor.spec.shape;
      const std::uint64_t size = byte_size(tensor.spec.dtype, shape);
      STEPWELL_CHECK(target.offset <= size && target.into.size() <= size - target.offset);
      plan(tensor, {{Shape(shape.size()), shape}, target.offset, target.into}, copies);
    }
    carry_out(copies);
  }

  void verify_file(std::size_t index) {
    const FileEntry& file = manifest_.files.at(index);
    const VerifiedFile source(store_, wait_, file);
    std::vector<bool>& checked = checked_blocks(index);
    if (file.role == FileEntry::Role::kModel || file.role == FileEntry::Role::kState) {
      // What a rank has read by a header needs no comparing with it.
      auto size = tables_ && !checks_tilings_ ? tables_->checked_header(index) : std::nullopt;
      if (!size) {
        const SafetensorsHeader header = read_safetensors_header(source, store_->url(file.path));
        compare_header(index, header);
        size = header.size;
      }
      std::fill_n(checked.begin(), divide_up(*size, file.block_size), true);
    }
    std::vector<bool> unchecked = checked;
    unchecked.flip();
    WindowBuffer scratch;
    sweep(source, file.block_size, unchecked, {}, scratch);
    checked.assign(checked.size(), true);
    if (tables_ && checks_tilings_) tables_->check_if_table(index);
  }

  [[nodiscard]] std::vector<std::size_t> files_for(int reader, int readers) {
    std::vector<std::size_t> files;
    for (std::size_t i = 0; i < (tables_ ? listed_files_ : manifest_.files.size()); ++i) {
      if (reader_of_file(manifest_.files[i].path, readers) == reader) files.push_back(i);
    }
    for (int rank = 0; tables_ && rank < manifest_.ranks; ++rank) {
      if (reader_of_rank(rank, manifest_.ranks, readers) != reader) continue;
      // The table itself, which comes last, was checked as it was read.
      const std::vector<std::size_t>& own = tables_->of_rank(rank).files;
      files.insert(files.end(), own.begin(), own.end() - 1);
    }
    return files;
  }

  [[nodiscard]] std::vector<bool>& checked_blocks(std::size_t file) {
    return checked_.try_emplace(file, manifest_.files.at(file).blocks.size()).first->second;
  }

  void check_sizes() {
    for (const FileEntry& file : manifest_.files) check_file_size(*store_, wait_, file);
  }

  [[nodiscard]] std::unique_ptr<ByteSource> open_file(std::size_t index) {
    return std::make_unique<VerifiedFile>(store_, wait_, manifest_.files.at(index));
  }

 private:
  using PlacedPiece = std::pair<const TensorSpec*, const Piece*>;

  void read_rank_tables(const Clock& clock, std::optional<ForRank> only) {
    listed_files_ = manifest_.files.size();
    tables_.emplace(store_, wait_, manifest_);
    if (!only) tables_->read_all(clock);
    for (int rank = 0; rank < manifest_.ranks; ++rank) {
      if (only && rank != 0 && rank % only->ranks != only->rank) continue;
      std::ranges::copy(tables_->of_rank(rank).per_rank_values,
                        std::back_inserter(manifest_.tensors));
      named_ranks_.insert(rank);
    }
  }

  void add_names(const std::vector<TensorEntry>& tensors) {
    for (const TensorEntry& tensor : tensors) {
      const int rank = tensor.spec.per_rank ? tensor.spec.per_rank->rank : kShared;
      by_name_[{tensor.spec.name, rank}] = &tensor;
      for (const std::string& alias : tensor.spec.aliases) by_name_[{alias, rank}] = &tensor;
    }
  }

  [[nodiscard]] const TensorEntry& tensor_for(const TensorTarget& target) {
    const TensorEntry* tensor = find(target.name, target.rank);
    if (tensor == nullptr) throw unknown_tensor(target);
    return *tensor;
  }

  [[nodiscard]] Error unknown_tensor(const TensorTarget& target) const {
    const auto near = by_name_.lower_bound({target.name, kShared});
    std::string hint;
    if (near == by_name_.end() || near->first.first != target.name) {
      std::vector<std::string> names;
      for (const auto& [key, tensor] : by_name_) {
        if (names.empty() || names.back() != key.first) names.emplace_back(key.first);
      }
      hint = names.empty() ? "it has no tensors" : "it has " + printable(join(names, ", "));
    } else if (near->first.second == kShared) {
      hint = "all ranks share that tensor, so name no rank";
    } else {
      hint = fmt::format("that is a per-rank value, so name one of the {} ranks that saved it",
                         manifest_.ranks);
    }
    return make_error(ErrorCode::kMismatch, "checkpoint {} has no tensor '{}'{}; {}",
                      manifest_.id.str(), printable(target.name),
                      target.rank ? fmt::format(" of rank {}", *target.rank) : "", hint);
  }

  [[nodiscard]] ReadDestination destination_of(const TensorSpec& spec,
                                               const TensorTarget& target) const {
    const TensorView& into = target.into;
    if (into.dtype != spec.dtype || (target.start.empty() && into.shape != spec.shape)) {
      throw make_error(ErrorCode::kMismatch, "{} is {} {} in checkpoint {}, not {} {}",
                       describe_tensor(spec), dtype_name(spec.dtype), format_shape(spec.shape),
                       manifest_.id.str(), dtype_name(into.dtype), format_shape(into.shape));
    }
    Region region = Box{target.start.empty() ? Shape(spec.shape.size()) : target.start, into.shape};
    try {
      check_region(spec, region);
    } catch (const Error& error) {
      throw make_error(ErrorCode::kMismatch, "in checkpoint {}, {}", manifest_.id.str(),
                       error.what());
    }
    const std::uint64_t size = region_bytes(spec, region);
    if (into.data == nullptr && size > 0) {
      throw invalid("the target for {} has no memory", describe_tensor(spec));
    }
    return {std::get<Box>(std::move(region)), 0, {static_cast<std::byte*>(into.data), size}};
  }

  void plan(const TensorEntry& tensor, const ReadDestination& destination, CopiesByFile& copies) {
    for (const Piece& piece : tensor.pieces) {
      if (auto copy = PieceCopy::plan(tensor.spec, piece, destination)) {
        copies[piece.file].push_back(std::move(*copy));
      }
    }
    if (!tensor.tiling) return;
    for (const SavedRegion& saved : tables_->pieces_for(tensor, destination.box)) {
      if (auto copy = PieceCopy::plan(tensor.spec, {saved.region}, destination)) {
        const Piece piece = tables_->locate(tensor.spec, saved);
        copy->set_piece_offset(piece.offset);
        copies[piece.file].push_back(std::move(*copy));
      }
    }
  }

  void carry_out(CopiesByFile& copies) {
    WindowBuffer scratch;
    for (auto& [index, in_file] : copies) {
      const FileEntry& file = manifest_.files[index];
      const std::vector<bool> wanted = blocks_wanted(file, in_file);
      sweep(VerifiedFile(store_, wait_, file), file.block_size, wanted, std::move(in_file),
            scratch);
      std::vector<bool>& checked = checked_blocks(index);
      for (std::size_t block = 0; block < wanted.size(); ++block) {
        if (wanted[block]) checked[block] = true;
      }
    }
  }

  [[nodiscard]] const std::vector<PlacedPiece>& pieces_in(std::size_t file) {
    if (pieces_by_file_.empty()) {
      for (const auto& [spec, pieces, tiling] : manifest_.tensors) {
        for (const Piece& piece : pieces) pieces_by_file_[piece.file].emplace_back(&spec, &piece);
      }
    }
    return pieces_by_file_[file];
  }

  // Other programs go by the header, so they must find there what the manifest promises.
  void compare_header(std::size_t file, const SafetensorsHeader& header) {
    std::unordered_map<std::string_view, const SafetensorsHeader::Tensor*> stored;
    for (const auto& tensor : header.tensors) stored[tensor.name] = &tensor;
    for (const auto& [spec, piece] : pieces_in(file)) {
      if (region_bytes(*spec, piece->region) == 0) continue;
      const auto found = stored.find(stored_name(*spec, piece->region));
      if (found == stored.end() || found->second->dtype != spec->dtype ||
          found->second->shape != stored_shape(*spec, piece->region) ||
          header.size + found->second->begin != piece->offset) {
        throw damaged_file(
            *store_, manifest_.files[file].path,
            "has a header that disagrees with the manifest about " + describe_tensor(*spec));
      }
    }
  }

  std::shared_ptr<Store> store_;
  AbsenceWait wait_;
  bool checks_tilings_;  // against the shards' headers, which takes all of both
  std::string text_;
  Manifest manifest_;
  std::map<std::pair<std::string_view, int>, const TensorEntry*> by_name_;
  std::map<std::size_t, std::vector<bool>> checked_;  // by file and block
  std::map<std::size_t, std::vector<PlacedPiece>> pieces_by_file_;

  // For format 2.
  std::optional<RankTables> tables_;
  std::size_t listed_files_ = 0;  // in the manifest itself
  std::set<int> named_ranks_;     // whose per-rank values are in `by_name_`
};

CheckpointReader::CheckpointReader(std::shared_ptr<Store> store, const Env& env,
                                   const CheckpointId& id, const std::string& manifest_hash,
                                   std::optional<ForRank> only)
    : impl_(std::make_unique<Impl>(std::move(store), env, id, manifest_hash, only)) {}

CheckpointReader::~CheckpointReader() = default;

const Manifest& CheckpointReader::manifest() const { return impl_->manifest(); }

const std::string& CheckpointReader::manifest_text() const { return impl_->text(); }

const TensorSpec* CheckpointReader::find(std::string_view name, std::optional<int> rank) const {
  const TensorEntry* tensor = impl_->find(name, rank);
  return tensor == nullptr ? nullptr : &tensor->spec;
}

void CheckpointReader::read(const std::vector<TensorTarget>& targets) { impl_->read(targets); }

void CheckpointReader::check(const std::vector<TensorTarget>& targets) const {
  impl_->check(targets);
}

void CheckpointReader::read_stretches(const std::vector<Stretch>& stretches) {
  impl_->read_stretches(stretches);
}

void CheckpointReader::read_bytes(const std::vector<ByteTarget>& targets) {
  impl_->read_bytes(targets);
}

void CheckpointReader::verify_file(std::size_t file) { impl_->verify_file(file); }

std::vector<std::size_t> CheckpointReader::files_for(int reader, int readers) {
  return impl_->files_for(reader, readers);
}

void CheckpointReader::note_checked(std::size_t file, std::size_t block) {
  impl_->checked_blocks(file).at(block) = true;
}

void CheckpointReader::check_sizes() { impl_->check_sizes(); }

std::unique_ptr<ByteSource> CheckpointReader::open_file(std::size_t file) {
  return impl_->open_file(file);
}

std::vector<TensorInfo> list_tensors(const Manifest& manifest) {
  std::vector<TensorInfo> all;
  all.reserve(manifest.tensors.size());
  for (const TensorEntry& tensor : manifest.tensors) {
    const TensorSpec& spec = tensor.spec;
    all.push_back({spec.name, spec.dtype, spec.shape, spec.section, spec.aliases,
                   spec.per_rank ? std::optional(spec.per_rank->rank) : std::nullopt});
  }
  return all;
}

}  // namespace stepwell
