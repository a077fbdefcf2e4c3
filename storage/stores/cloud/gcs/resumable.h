#pragma once

#include <string>

#include "storage/stores/cloud/gcs/gcs_client.h"

namespace stepwell::cloud {

// Uploads `source` through a resumable session, and through a new one if that expires or the
// stored object's CRC32C differs from the source's.
void upload_resumably(GcsClient& client, Call& call, const std::string& name,
                      const ByteSource& source);

}  // namespace stepwell::cloud
