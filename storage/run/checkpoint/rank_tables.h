#pragma once

#include <map>
#include <memory>

#include "storage/run/checkpoint/absence_wait.h"
#include "storage/run/checkpoint/grid.h"

namespace stepwell {

// What a checkpoint of format 2 keeps with each rank's shards, read when it is first needed. What
// is missing, altered or malformed throws kDamaged.
class RankTables {
 public:
  // Reading a rank's table adds its shards, and then the table itself, to the manifest's `files`.
  RankTables(std::shared_ptr<Store> store, const AbsenceWait& wait, Manifest& manifest)
      : store_(std::move(store)), wait_(wait), manifest_(manifest) {}

  struct Table {
    std::vector<std::size_t> files;
    std::vector<TensorEntry> per_rank_values;
  };
  const Table& of_rank(int rank);
  void read_all(const Clock& clock);

  // The pieces of a tiled tensor that hold `window`, checked to hold each element of it once.
  [[nodiscard]] const std::vector<SavedRegion>& pieces_for(const TensorEntry& tensor,
                                                           const Box& window);

  // By the headers of that rank's shards.
  [[nodiscard]] Piece locate(const TensorSpec& spec, const SavedRegion& saved);

  // The size of a shard's header, if `locate` has read and checked it.
  [[nodiscard]] std::optional<std::uint64_t> checked_header(std::size_t file) const;

  // If the file is a rank's table, checks that its shards have all that the tilings say.
  void check_if_table(std::size_t file);

 private:
  // A name with a type and a shape, by its hash: a reader of a whole model holds millions.
  using PieceKey = std::pair<std::uint64_t, std::uint64_t>;
  struct Header {
    std::uint64_t size = 0;
    std::vector<std::pair<PieceKey, std::uint64_t>> offsets;  // sorted
  };
  struct Search {
    Shape shape;
    int bits = 0;
    Box window;
    std::vector<SavedRegion> found;
  };

  [[nodiscard]] static PieceKey key_of(std::string name, DType dtype, const Shape& shape);
  [[nodiscard]] std::string path_of(int rank) const;
  const Table& adopt(int rank, std::string text);
  const Header& header_of(std::size_t file);
  void sort_pieces_by_rank();

  std::shared_ptr<Store> store_;
  const AbsenceWait& wait_;
  Manifest& manifest_;
  std::map<int, Table> tables_;
  std::map<std::size_t, int> ranks_by_table_file_;
  std::map<std::size_t, Header> headers_;
  std::map<std::size_t, Search> last_search_;  // by tiling

  // Only for `check_if_table`.
  std::vector<std::vector<const TensorSpec*>> tensors_by_tiling_;
  std::vector<std::vector<std::pair<std::size_t, Region>>> pieces_by_rank_;  // with their tiling
};

}  // namespace stepwell
