#pragma once

#include <string>

#include "storage/stores/cloud/s3/s3_client.h"

namespace stepwell::cloud {

// An object of this size or less is one PUT.
inline constexpr std::uint64_t kSmallestPart = kWindowSize;

// A part size with which `total` bytes fit in S3's 10,000 parts.
[[nodiscard]] std::uint64_t part_size_for(std::uint64_t total);

// Uploads `source` in parallel parts. A failed upload is aborted if the server still answers.
void upload_in_parts(S3Client& client, Session& session, const std::string& name,
                     const std::string& url, const ByteSource& source);

// An object that the server copies, as long as it has this ETag.
struct CopySource {
  std::string path;  // "/bucket/name", encoded
  std::string etag;
  std::uint64_t size = 0;
};

// Like `upload_in_parts`, with no data passing through this host.
void copy_in_parts(S3Client& client, Session& session, const std::string& name,
                   const std::string& url, const CopySource& source);

// Aborts the unfinished uploads whose names start with `prefix`.
void abort_uploads(S3Client& client, Call& call, const std::string& prefix);

// A name in a listing, which the server may or may not have encoded as it was asked to.
[[nodiscard]] std::string listed_name(pugi::xml_node listing, std::string_view text);

// pugixml's text for `xml`, on one line.
[[nodiscard]] std::string xml_text(const pugi::xml_document& xml);

}  // namespace stepwell::cloud
