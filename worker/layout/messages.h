#pragma once

#include "base/wire.h"
#include "storage/run/checkpoint/manifest.h"

// What ranks tell rank 0 about the boxes that they hold, and what it answers. None of it grows as
// ranks times tensors: a rank sends each distinct cut once, and of the ranks with equal lists of
// tensors only one sends the list.
namespace stepwell {

// A rank's regions of a tensor. Tensors of one type and shape that it holds alike share a cut.
using Cut = std::vector<Region>;

struct HeldTensor {
  TensorSpec spec;
  bool subset = false;
  bool may_differ = false;
  std::size_t cut = 0;  // cuts are numbered in the order of their first tensors
};

struct Holdings {
  std::vector<Cut> cuts;
  std::vector<HeldTensor> tensors;  // by name
};

struct HoldingsSummary {
  bool changed = false;  // since the last agreement
  bool subset = false;
  std::string list_hash;
  std::uint64_t tensors = 0;
  std::uint64_t boxes = 0;
  std::uint64_t per_rank_values = 0;
};

// What a rank is to send after its summary.
enum class HoldingsWanted { kNothing, kCuts, kAll };

// A rank's place among the holders of one box.
struct HolderPlace {
  int group = 0;  // the same for all boxes with these holders; 0 if it is compared with nobody
  int position = 0;
  int holders = 1;  // those that take turns to save it
};

// Tensors that every rank holds alike form a family. A box of its n-th tensor is saved by the
// holder at the position (first_turn + n) % holders.
struct FamilyPlaces {
  std::int64_t first_turn = 0;
  std::vector<HolderPlace> places;  // by region of the cut
};

struct Assignment {
  bool subsets = false;  // some rank has declared one
  bool binding = false;  // otherwise each rank saves all its boxes, and may move them unannounced
  bool tabled = false;   // checkpoints have format 2

  // A tensor's family has the number of its cut, unless `other_families` lists the tensor.
  std::vector<FamilyPlaces> families;
  std::map<std::size_t, std::size_t> other_families;
};

constexpr DType wire_last(DType /*type*/) { return DType::kF4; }
constexpr Section wire_last(Section /*type*/) { return Section::kState; }
constexpr HoldingsWanted wire_last(HoldingsWanted /*type*/) { return HoldingsWanted::kAll; }
STEPWELL_WIRE_FIELDS(Box, it.start, it.extent)
STEPWELL_WIRE_FIELDS(FlatRange, it.begin, it.count)
STEPWELL_WIRE_FIELDS(HeldTensor, it.spec.name, it.spec.dtype, it.spec.shape, it.spec.section,
                     it.spec.aliases, it.subset, it.may_differ, it.cut)
STEPWELL_WIRE_FIELDS(Holdings, it.cuts, it.tensors)
STEPWELL_WIRE_FIELDS(HoldingsSummary, it.changed, it.subset, it.list_hash, it.tensors, it.boxes,
                     it.per_rank_values)
STEPWELL_WIRE_FIELDS(HolderPlace, it.group, it.position, it.holders)
STEPWELL_WIRE_FIELDS(FamilyPlaces, it.first_turn, it.places)
STEPWELL_WIRE_FIELDS(Assignment, it.subsets, it.binding, it.tabled, it.families, it.other_families)

}  // namespace stepwell
