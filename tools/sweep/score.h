#pragma once

#include <stepwell/keep.h>

#include <cstddef>
#include <string>
#include <string_view>

namespace stepwell::sweep {

struct Score {
  Metrics metrics;
  std::string warning;  // what looked like a score, or a part of one, and was not read
};

// Finds the score in a command's output, however long, in bounded memory.
class ScoreReader {
 public:
  static constexpr std::size_t kMaxLineBytes = 1 << 20;

  void feed(std::string_view output);

  // The numbers of the JSON object on the last line that is not blank.
  [[nodiscard]] Score score() const;

 private:
  std::string last_;     // both hold at most one byte more than the limit,
  std::string current_;  // and start with no space
};

}  // namespace stepwell::sweep
