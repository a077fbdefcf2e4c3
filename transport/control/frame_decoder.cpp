#include "transport/control/frame_decoder.h"

#include <stepwell/text.h>

#include <boost/endian/conversion.hpp>
#include <utility>

#include "base/error.h"

namespace stepwell {
namespace {

// Moves bytes from `input` to `text`, and says whether that has reached `size`.
bool fill(std::string& text, std::size_t size, std::string_view& input) {
  const std::string_view part = input.substr(0, size - text.size());
  text.append(part);
  input.remove_prefix(part.size());
  return text.size() == size;
}

}  // namespace

std::string frame_header(std::size_t length) {
  std::string header(kFrameHeaderSize, '\0');
  boost::endian::store_little_u32(reinterpret_cast<unsigned char*>(header.data()), length);
  return header;
}

std::size_t frame_length(std::string_view header) {
  return boost::endian::load_little_u32(reinterpret_cast<const unsigned char*>(&header.front()));
}

std::optional<std::string> FrameDecoder::next(std::string_view& input) {
  if (!fill(header_, kFrameHeaderSize, input)) return std::nullopt;
  const std::size_t length = frame_length(header_);
  if (length > max_length_) {
    throw invalid("a control message claims {}, and the limit is {}", format_bytes(length),
                  format_bytes(max_length_));
  }
  if (!fill(content_, length, input)) return std::nullopt;
  header_.clear();
  return std::exchange(content_, {});
}

}  // namespace stepwell
