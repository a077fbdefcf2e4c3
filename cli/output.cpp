#include "cli/output.h"

#include <stepwell/error.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "base/logger.h"

namespace stepwell::cli {

void print_result(std::string_view text) {
  const int failure = write_fully(STDOUT_FILENO, text);
  if (failure == EPIPE) throw OutputClosed();
  if (failure != 0) {
    throw Error(ErrorCode::kFailed, "cannot write to standard output: " + errno_text(failure));
  }
}

}  // namespace stepwell::cli
