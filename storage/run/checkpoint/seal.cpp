#include "storage/run/checkpoint/seal.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checkpoint/absence_wait.h"
#include "storage/run/checkpoint/json_text.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/names.h"

namespace stepwell {
namespace {

// With more files than this, one listing is cheaper than asking for each.
constexpr std::size_t kListFrom = 16;

// Joins reports in rank order, so the result is the same whoever does it.
class Merger {
 public:
  explicit Merger(const SealRequest& request)
      : manifest_{request.run_id, request.id, static_cast<int>(request.reports.size())} {}

  void add(int rank, std::string report) {
    Manifest part = decode_report(std::move(report), fmt::format("the report of rank {}", rank));
    if (part.id != manifest_.id) {
      throw make_error(ErrorCode::kInvalid, "the report of rank {} is for {}, not {}", rank,
                       part.id.str(), manifest_.id.str());
    }
    std::vector<std::size_t> files;
    files.reserve(part.files.size());
    for (FileEntry& file : part.files) files.push_back(add_file(rank, std::move(file)));
    for (TensorEntry& tensor : part.tensors) {
      TensorEntry& merged = entry_for(rank, std::move(tensor.spec));
      for (Piece& piece : tensor.pieces) {
        if (piece.file >= files.size()) {
          throw make_error(ErrorCode::kInvalid,
                           "rank {} reports {} in a file that it does not list", rank,
                           describe_tensor(merged.spec));
        }
        piece.file = files[piece.file];
        add_piece(merged, std::move(piece));
      }
    }
    manifest_.metadata.merge(part.metadata);
    manifest_.metrics.merge(part.metrics);
  }

  [[nodiscard]] Manifest take() { return std::move(manifest_); }
  [[nodiscard]] int rank_of_file(const std::string& path) const { return files_.at(path).rank; }

 private:
  struct First {
    std::size_t index;
    int rank;
  };

  std::size_t add_file(int rank, FileEntry file) {
    const auto [found, is_new] = files_.try_emplace(file.path, First{manifest_.files.size(), rank});
    const First& first = found->second;
    if (is_new) {
      manifest_.files.push_back(std::move(file));
    } else if (manifest_.files[first.index] != file) {
      throw make_error(ErrorCode::kInvalid, "ranks {} and {} both wrote {}, with different bytes",
                       first.rank, rank, printable(file.path));
    }
    return first.index;
  }

  TensorEntry& entry_for(int rank, TensorSpec spec) {
    const auto [found, is_new] =
        tensors_.try_emplace({spec.name, spec.per_rank ? spec.per_rank->rank : -1},
                             First{manifest_.tensors.size(), rank});
    if (is_new) return manifest_.tensors.emplace_back(TensorEntry{std::move(spec), {}});
    TensorEntry& entry = manifest_.tensors[found->second.index];
    if (entry.spec != spec) {
      throw make_error(ErrorCode::kInvalid,
                       "rank {} has {} as {}, but rank {} as {}; track it alike on every rank",
                       found->second.rank, describe_tensor(spec), describe_spec(entry.spec), rank,
                       describe_spec(spec));
    }
    return entry;
  }

  // Empty parts say nothing, but an empty tensor keeps one piece, so that the index can name a
  // file.
  static void add_piece(TensorEntry& tensor, Piece piece) {
    check_region(tensor.spec, piece.region);
    if (region_bytes(tensor.spec, piece.region) > 0 ||
        (tensor.pieces.empty() && is_whole(tensor.spec, piece.region))) {
      tensor.pieces.push_back(std::move(piece));
    }
  }

  Manifest manifest_;
  std::map<std::string, First> files_;
  std::map<std::pair<std::string, int>, First> tensors_;
};

void await_files(Store& store, const AbsenceWait& wait, const Manifest& manifest,
                 const Merger& merger, int writer) {
  const std::string folder = manifest.id.folder();
  std::map<std::string, std::uint64_t> listed;
  if (manifest.files.size() > kListFrom) {
    for (const ListItem& item : store.list(folder, {.recursive = true})) {
      listed[fmt::format("{}/{}", folder, item.name)] = item.size;
    }
  }
  for (const FileEntry& file : manifest.files) {
    const auto found = listed.find(file.path);
    if (found != listed.end() && found->second == file.size) continue;
    std::optional<std::uint64_t> size;
    if (wait.until(file.path, [&] { return (size = store.size(file.path)) == file.size; }))
      continue;
    throw make_error(ErrorCode::kStorage,
                     "rank {} wrote {} bytes to {}, but rank {} finds {}; check that all ranks see "
                     "the same storage there and that nothing else removes files from the run",
                     merger.rank_of_file(file.path), file.size, store.url(file.path), writer,
                     size ? fmt::format("{} bytes", *size) : "it missing");
  }
}

// Nothing unless the folder holds every model tensor whole, under its own name.
std::optional<std::string> hugging_face_index(const Manifest& manifest) {
  const std::string folder = manifest.id.folder() + "/";
  std::vector<const TensorEntry*> model;
  std::uint64_t total = 0;
  for (const TensorEntry& tensor : manifest.tensors) {
    if (tensor.spec.section != Section::kModel) continue;
    if (tensor.pieces.size() != 1 || !keeps_its_name(tensor.spec, tensor.pieces[0].region) ||
        !manifest.files[tensor.pieces[0].file].path.starts_with(folder)) {
      return std::nullopt;
    }
    model.push_back(&tensor);
    total += byte_size(tensor.spec.dtype, tensor.spec.shape);
  }
  if (model.empty()) return std::nullopt;
  const auto line = [&](const TensorEntry* tensor) {
    return fmt::format("{}:{}", json_string(tensor->spec.name),
                       json_string(manifest.files[tensor->pieces[0].file].path_in_folder()));
  };
  return fmt::format("{{\"metadata\":{{\"total_size\":{}}},\"weight_map\":{{\n{}}}}}\n", total,
                     json_list(model, line, ",\n"));
}

// Another writer of the same step may have got there first, with the same bytes.
void create_or_confirm(Store& store, const Env& env, const std::string& key,
                       const std::string& text) {
  if (store.create(key, text) == Store::Created::kYes) return;
  std::optional<std::string> found;
  const auto look = [&] { return (found = store.read(key, kMaxManifestSize)).has_value(); };
  if (!AbsenceWait(store, env).until(key, look)) {
    throw make_error(ErrorCode::kStorage, "{} was removed while its checkpoint was being saved",
                     store.url(key));
  }
  if (*found != text) {
    throw make_error(ErrorCode::kDamaged,
                     "{} exists already with other content, so this save is not published",
                     store.url(key));
  }
  store.sync(key.substr(0, key.rfind('/')));
}

void check_size(const std::string& text) {
  if (text.size() <= kMaxManifestSize) return;
  throw make_error(ErrorCode::kInvalid,
                   "the checkpoint's manifest would have {}, and the limit is {}; keep large "
                   "metadata in tensors or side files",
                   format_bytes(text.size()), format_bytes(kMaxManifestSize));
}

}  // namespace

entry::Publish publish_entry(const Manifest& manifest, std::string_view text, int writer) {
  entry::Publish publish{.id = manifest.id,
                         .manifest_hash = hash_text(text).tagged(),
                         .bytes = text.size(),
                         .ranks = manifest.ranks,
                         .writer = writer,
                         .metrics = manifest.metrics};
  const std::string folder = manifest.id.folder() + "/";
  for (const FileEntry& file : manifest.files) {
    publish.bytes += file.size;
    if (!file.path.starts_with(folder)) {
      publish.uses.push_back(file.path);
    } else if (file.role == FileEntry::Role::kSide) {
      publish.side_files.emplace_back(file.path_in_folder());
    }
  }
  return publish;
}

entry::Publish seal_checkpoint(Store& store, const Env& env, SealRequest request) {
  const AbsenceWait wait(store, env);
  Merger merger(request);
  for (std::size_t rank = 0; rank < request.reports.size(); ++rank) {
    merger.add(static_cast<int>(rank), std::move(request.reports[rank]));
  }
  Manifest manifest = merger.take();
  check_manifest(manifest);
  await_files(store, wait, manifest, merger, request.writer);

  const std::string folder = manifest.id.folder();
  if (const auto index = hugging_face_index(manifest)) {
    const std::string path = fmt::format("{}/{}", folder, kIndexName);
    manifest.files.push_back(hash_file(path, FileEntry::Role::kIndex, bytes_of(*index)));
    create_or_confirm(store, env, path, *index);
  }
  EncodedManifest encoded = encode_manifest(manifest);
  check_size(encoded.text);
  for (auto& table : encoded.tables) {
    check_size(table.text);
    create_or_confirm(store, env, table.file.path, table.text);
    manifest.files.push_back(std::move(table.file));
  }
  create_or_confirm(store, env, fmt::format("{}/{}", folder, kManifestName), encoded.text);
  return publish_entry(manifest, encoded.text, request.writer);
}

}  // namespace stepwell
