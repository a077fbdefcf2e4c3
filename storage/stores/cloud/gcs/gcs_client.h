#pragma once

#include <functional>
#include <string>
#include <vector>

#include "storage/stores/cloud/credential.h"

namespace stepwell::cloud {

struct GcsRequest {
  HttpRequest http;             // its URL is only a path and a query
  std::string_view permission;  // for messages
  std::vector<int> allow{};     // statuses that the caller handles
  bool changes_object = false;  // which is allowed once a second for each name

  // Whether the body of a success makes sense. If not, the request is tried again.
  std::function<bool(const HttpResponse&)> is_sound{};
};

// Sends the JSON API requests for one bucket. Thread-safe.
class GcsClient {
 public:
  GcsClient(Session& session, std::string bucket);

  // Tries until the request succeeds or fails in an allowed way; otherwise throws.
  HttpResponse send(Call& call, const GcsRequest& request);

  // One try without credentials, for an upload session, whose URL is a credential itself.
  [[nodiscard]] HttpResponse send_once(Call& call, HttpRequest request);

  // The error for an answer that no retry can mend.
  [[nodiscard]] Error explain(const Call& call, const HttpResponse& response,
                              std::string_view permission, std::string_view source) const;

  [[nodiscard]] std::string objects_path() const { return "/storage/v1/b/" + bucket_ + "/o"; }

 private:
  Session& session_;
  std::string bucket_;
  std::string origin_ = "https://storage.googleapis.com";
  std::string_view why_anonymous_;
  CredentialCache credentials_;
};

// The server's words in an error answer, which is JSON or, for a download, plain text.
[[nodiscard]] std::string gcs_message(const HttpResponse& response);

[[nodiscard]] std::string describe_gcs(const Call& call, const HttpResponse& response);

// Whether the server refused an upload because it arrived changed.
[[nodiscard]] bool is_checksum_refusal(const HttpResponse& response);

// The fields of an object resource; none if the body is something else.
[[nodiscard]] Fields object_resource(const HttpResponse& response);

}  // namespace stepwell::cloud
