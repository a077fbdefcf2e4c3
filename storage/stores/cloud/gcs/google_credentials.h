#pragma once

#include "storage/stores/cloud/credential.h"

namespace stepwell::cloud {

// An access token from application default credentials: the file in
// GOOGLE_APPLICATION_CREDENTIALS, else gcloud's file, else the metadata server.
[[nodiscard]] Credential fetch_google_credential(const Call& call, bool worked_before);

}  // namespace stepwell::cloud
