#pragma once

#include "storage/stores/cloud/credential.h"

namespace stepwell::cloud {

// Takes the first source that is set up: the environment, the profile (a role, keys or
// credential_process), web identity, the container, the instance role. A source that is set up but
// fails is an error; the next one is not tried. Reads the files anew each time.
[[nodiscard]] Credential fetch_aws_credential(const Call& call, bool worked_before);

}  // namespace stepwell::cloud
