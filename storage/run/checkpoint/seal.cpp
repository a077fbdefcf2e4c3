#include "storage/run/checkpoint/seal.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checkpoint/absence_wait.h"
#include "storage/run/checkpoint/json_text.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checkpoint/short_report.h"

namespace stepwell {
namespace {

// With more files than this, one listing is cheaper than asking for each.
constexpr std::size_t kListFrom = 16;

void check_report_id(int rank, const std::string& reported, const CheckpointId& id) {
  if (reported == id.str()) return;
  throw invalid("the report of rank {} is for {}, not {}", rank, printable(reported), id.str());
}

// The ranks' reports, joined.
struct Reported {
  Manifest manifest;
  std::vector<FileEntry> unlisted{};  // the files that rank tables stand for; with no hashes
  std::vector<int> writers{};         // of the manifest's files, and then of those

  // Empty unless the folder holds every model tensor whole, under its own name.
  std::vector<std::pair<std::string, ShortReport::WholeTensor>> weight_map{};
};

// Joins reports in rank order, so the result is the same whoever does it.
class Merger {
 public:
  explicit Merger(const SealRequest& request)
      : manifest_{request.run_id, request.id, static_cast<int>(request.reports.size())} {}

  void add(int rank, std::string report) {
    Manifest part = decode_report(std::move(report), fmt::format("the report of rank {}", rank));
    check_report_id(rank, part.id.str(), manifest_.id);
    std::vector<std::size_t> files;
    files.reserve(part.files.size());
    for (FileEntry& file : part.files) files.push_back(add_file(rank, std::move(file)));
    for (TensorEntry& tensor : part.tensors) {
      TensorEntry& merged = entry_for(rank, std::move(tensor.spec));
      for (Piece& piece : tensor.pieces) {
        if (piece.file >= files.size()) {
          throw invalid("rank {} reports {} in a file that it does not list", rank,
                        describe_tensor(merged.spec));
        }
        piece.file = files[piece.file];
        add_piece(merged, std::move(piece));
      }
    }
    manifest_.metadata.merge(part.metadata);
    manifest_.metrics.merge(part.metrics);
  }

  [[nodiscard]] Reported take() {
    check_manifest(manifest_);
    Reported reported{std::move(manifest_)};
    const Manifest& manifest = reported.manifest;
    for (const FileEntry& file : manifest.files)
      reported.writers.push_back(files_.at(file.path).rank);
    const std::string folder = manifest.id.folder() + "/";
    for (const auto& [spec, pieces, tiling] : manifest.tensors) {
      if (spec.section != Section::kModel) continue;
      if (pieces.size() != 1 || !keeps_its_name(spec, pieces[0].region) ||
          !manifest.files[pieces[0].file].path.starts_with(folder)) {
        reported.weight_map.clear();
        break;
      }
      reported.weight_map.push_back({spec.name,
                                     {std::string(manifest.files[pieces[0].file].path_in_folder()),
                                      byte_size(spec.dtype, spec.shape)}});
    }
    return reported;
  }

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
      throw invalid("ranks {} and {} both wrote {}, with different bytes", first.rank, rank,
                    printable(file.path));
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
      throw invalid("rank {} has {} as {}, but rank {} as {}; track it alike on every rank",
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

Reported join_reports(SealRequest& request) {
  Merger merger(request);
  for (std::size_t rank = 0; rank < request.reports.size(); ++rank) {
    merger.add(static_cast<int>(rank), std::move(request.reports[rank]));
  }
  return merger.take();
}

Reported join_short_reports(const SealRequest& request) {
  const ShortReport first = decode_short_report(request.reports.front(), 0);
  Reported reported{decode_report(first.listed, "the report of rank 0")};
  Manifest& manifest = reported.manifest;
  manifest.run_id = request.run_id;
  manifest.ranks = static_cast<int>(request.reports.size());
  check_manifest(manifest);
  reported.writers.resize(manifest.files.size());

  const std::string folder = request.id.folder() + "/";
  std::map<std::string, ShortReport::WholeTensor> model;
  bool model_is_whole = true;
  std::uint64_t tiled_bytes = 0;
  for (int rank = 0; rank < manifest.ranks; ++rank) {
    ShortReport report = decode_short_report(request.reports[static_cast<std::size_t>(rank)], rank);
    check_report_id(rank, report.id, request.id);
    manifest.rank_tables.push_back(report.table_hash);
    for (const auto& [name, size] : report.sizes) {
      reported.unlisted.push_back({.path = folder + name, .size = size});
      reported.writers.push_back(rank);
    }
    tiled_bytes += report.tiled_bytes;
    model_is_whole = model_is_whole && report.model;
    if (model_is_whole) model.merge(*report.model);
  }
  if (tiled_bytes != first.all_tiled_bytes) {
    throw invalid(
        "the ranks have saved {} bytes of tensors that have {}; track them alike on "
        "every rank",
        tiled_bytes, first.all_tiled_bytes);
  }
  if (model_is_whole) reported.weight_map.assign(model.begin(), model.end());
  return reported;
}

void await_files(Store& store, const AbsenceWait& wait, const Reported& reported, int writer) {
  const std::string folder = reported.manifest.id.folder();
  std::unordered_map<std::string, std::uint64_t> listed;
  if (reported.writers.size() > kListFrom) {
    for (const ListItem& item : store.list(folder, {.recursive = true})) {
      listed[fmt::format("{}/{}", folder, item.name)] = item.size;
    }
  }
  auto rank = reported.writers.begin();
  const auto await = [&](const FileEntry& file) {
    const int written_by = *rank++;
    const auto found = listed.find(file.path);
    if (found != listed.end() && found->second == file.size) return;
    std::optional<std::uint64_t> size;
    if (wait.until(file.path, [&] { return (size = store.size(file.path)) == file.size; })) return;
    throw make_error(ErrorCode::kStorage,
                     "rank {} wrote {} bytes to {}, but rank {} finds {}; check that all ranks see "
                     "the same storage there and that nothing else removes files from the run",
                     written_by, file.size, store.url(file.path), writer,
                     size ? fmt::format("{} bytes", *size) : "it missing");
  };
  std::ranges::for_each(reported.manifest.files, await);
  std::ranges::for_each(reported.unlisted, await);
}

std::string hugging_face_index(const Reported& reported) {
  std::uint64_t total = 0;
  for (const auto& [name, tensor] : reported.weight_map) total += tensor.bytes;
  const auto line = [](const auto& item) {
    return fmt::format("{}:{}", json_string(item.first), json_string(item.second.file));
  };
  return fmt::format("{{\"metadata\":{{\"total_size\":{}}},\"weight_map\":{{\n{}}}}}\n", total,
                     json_list(reported.weight_map, line, ",\n"));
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
  const bool tabled = !request.reports.empty() && is_short_report(request.reports.front());
  Reported reported = tabled ? join_short_reports(request) : join_reports(request);
  await_files(store, wait, reported, request.writer);

  Manifest& manifest = reported.manifest;
  const std::string folder = manifest.id.folder();
  if (!reported.weight_map.empty()) {
    const std::string path = fmt::format("{}/{}", folder, kIndexName);
    const std::string index = hugging_face_index(reported);
    manifest.files.push_back(hash_file(path, FileEntry::Role::kIndex, bytes_of(index)));
    create_or_confirm(store, env, path, index);
  }
  EncodedManifest encoded = encode_manifest(manifest);
  check_manifest_size(encoded.text);
  for (auto& table : encoded.tables) {
    check_manifest_size(table.text);
    create_or_confirm(store, env, table.file.path, table.text);
    manifest.files.push_back(std::move(table.file));
  }
  create_or_confirm(store, env, fmt::format("{}/{}", folder, kManifestName), encoded.text);
  std::ranges::move(reported.unlisted, std::back_inserter(manifest.files));
  return publish_entry(manifest, encoded.text, request.writer);
}

}  // namespace stepwell
