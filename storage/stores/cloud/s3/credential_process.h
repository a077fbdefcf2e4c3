#pragma once

#include <string>
#include <vector>

#include "storage/stores/cloud/call.h"

namespace stepwell::cloud {

// Splits at spaces, honouring quotes and backslashes as a shell does, but expands nothing.
// Throws kInvalid for an open quote.
[[nodiscard]] std::vector<std::string> split_command(std::string_view command);

// Runs `command` without a shell and returns its standard output. Its arguments and all that it
// prints may be secret, so errors quote neither.
[[nodiscard]] std::string run_credential_process(const Call& call, std::string_view command);

}  // namespace stepwell::cloud
