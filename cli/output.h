#pragma once

#include <exception>
#include <string_view>

namespace stepwell::cli {

// The reader of standard output has gone, as in `stepwell ls RUN | head -1`. The program cleans up
// and ends without a message.
class OutputClosed : public std::exception {};

// Writes to standard output at once. Throws OutputClosed, or an Error if the write fails.
void print_result(std::string_view text);

}  // namespace stepwell::cli
