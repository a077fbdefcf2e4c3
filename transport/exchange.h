#pragma once

#include <stepwell/group.h>

#include "transport/communicator.h"

namespace stepwell {

// The ranks of Group::from_exchange, of which there are two or more. A collective.
[[nodiscard]] std::shared_ptr<Communicator> open_exchange(int rank, int size,
                                                          Group::Exchange exchange);

}  // namespace stepwell
