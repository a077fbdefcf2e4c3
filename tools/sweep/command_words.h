#pragma once

#include <stepwell/keep.h>

#include <string>
#include <vector>

namespace stepwell::sweep {

// The words of `-- CMD` for one trial. `{key}` stands for a parameter or for one of `others`,
// unless a `$` comes before it; parameters that no word names are added as key=value. Throws
// kInvalid rather than put shell syntax into a word that looks like a script.
[[nodiscard]] std::vector<std::string> command_words(const std::vector<std::string>& pattern,
                                                     const Settings& params,
                                                     const Settings& others);

}  // namespace stepwell::sweep
