#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "storage/run/log/run_state.h"
#include "storage/stores/store.h"

namespace stepwell {

// Moves the files of checkpoints from one store to another, in bounded memory.
struct Transfer {
  // Hears from any thread how many more bytes were written and read back. It may throw.
  using Count = std::function<void(std::uint64_t written, std::uint64_t checked)>;

  std::shared_ptr<Store> from;
  std::shared_ptr<Store> to;
  Env env;
  Count count;

  // Writes what the destination lacks and reads all of it back, the manifest last. Only the source
  // causes kDamaged. `held` is the destination's run, whose checkpoints' files are never rewritten.
  void copy(const entry::Publish& checkpoint, const RunState& held) const;

  // Throws kDamaged unless the checkpoint is whole in the source.
  void check_source(const entry::Publish& checkpoint) const;

  // Removes what `copy` wrote of a checkpoint that will not be published.
  void discard(const entry::Publish& checkpoint) const;
};

}  // namespace stepwell
