#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "transport/links.h"

// How ranks find each other without MPI. Rank 0 listens, and leaves an invitation where only the
// job can read it. The others call, and once all have, they learn each other's addresses and
// secrets. The invitation is then worthless, as is any that an earlier attempt has left.
namespace stepwell {

struct MeetingPoint {
  // Rank 0's, called again every few seconds, and with an empty text to take the invitation down.
  // Not set where the others know the port, and STEPWELL_SECRET is the whole secret.
  std::function<void(const std::string& invitation)> post;
  // The other ranks'. Empty while there is none.
  std::function<std::string()> read;

  std::string place;   // for messages, such as "through `stepwell launch`"
  std::string advice;  // for a meeting that some rank misses
  std::uint16_t port = 0;
};

// Stands for the secret in an invitation that was not posted.
inline constexpr const char* kNoPostedSecret = "none";

// STEPWELL_SECRET, which every caller must prove too, or else nothing. Throws kInvalid if short.
[[nodiscard]] std::string shared_secret();

struct Meeting {
  int rank = 0;
  int size = 0;
  bool one_host = false;  // false if not known
  MeetingPoint point;
  Duration timeout{0};
  Poll poll{};
  std::optional<std::string> interfaces{};  // in place of STEPWELL_INTERFACE
};

struct Met {
  std::shared_ptr<Links> links;
  std::shared_ptr<Communicator> ranks;
};

// A collective. What it listens with lasts until exit. Throws kRankFailed, naming them, if some
// ranks do not come in time.
[[nodiscard]] Met meet_ranks(const Meeting& meeting);

}  // namespace stepwell
