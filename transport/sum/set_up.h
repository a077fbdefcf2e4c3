#pragma once

#include "transport/sum/sums.h"

// What ranks settle together before they can sum, whatever carries their messages.
namespace stepwell {

// Ranks with equal `host`s are on one host.
[[nodiscard]] Placement find_placement(int rank, const std::string& host, const Gather& gather);

// The first that any rank has, or else nothing.
[[nodiscard]] std::string first_objection(Communicator& group, const std::string& mine,
                                          const Poll& poll);

// Through shared memory within a host, and through the group's network between hosts.
[[nodiscard]] std::unique_ptr<GradientSum> set_up_exact_sum(Communicator& group,
                                                            const GradientOptions& options,
                                                            Placement place, const Poll& poll);

}  // namespace stepwell
