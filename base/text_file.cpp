#include "base/text_file.h"

#include <fcntl.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/stringbuffer.h>

#include <array>

#include "base/descriptor.h"

namespace stepwell {

std::optional<std::string> read_up_to(const std::string& path, std::size_t limit) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  std::string bytes;
  std::array<char, 16384> block{};
  while (bytes.size() <= limit) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), block.data(), block.size()));
    if (count < 0) return std::nullopt;
    if (count == 0) break;
    bytes.append(block.data(), static_cast<std::size_t>(count));
  }
  return bytes.substr(0, limit + 1);
}

std::optional<std::string> decode_text(std::string_view bytes) {
  using namespace rapidjson;
  std::string padded(bytes);
  if (padded.size() < 4) padded.resize(4);  // RapidJSON sees no mark in less
  MemoryStream raw(padded.data(), padded.size());
  AutoUTFInputStream<unsigned, MemoryStream> input(raw);
  if (input.GetType() == kUTF8) {
    if (bytes.find('\0') != std::string_view::npos) return std::nullopt;
    return std::string(bytes.substr(input.HasBOM() ? 3 : 0));
  }
  StringBuffer text;
  while (input.Peek() != 0) {
    if (!Transcoder<AutoUTF<unsigned>, UTF8<>>::Transcode(input, text)) return std::nullopt;
  }
  if (raw.Tell() < bytes.size()) return std::nullopt;
  return text.GetString();
}

}  // namespace stepwell
