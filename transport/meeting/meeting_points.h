#pragma once

#include "transport/meeting/launcher.h"
#include "transport/meeting/meeting.h"

namespace stepwell {

// Where the ranks of `launcher` meet. It touches nothing until it is used. Throws kInvalid if there
// is no such place.
[[nodiscard]] MeetingPoint meeting_point_for(const Launcher& launcher);

}  // namespace stepwell
