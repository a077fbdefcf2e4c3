#pragma once

#include <string>
#include <vector>

namespace stepwell {

// One of NVIDIA's libraries, which only some jobs need. It is never unloaded.
class NvidiaLibrary {
 public:
  struct Name {
    std::string file;
    std::string package{};  // its folder in a Python environment, if PyPI has it
  };

  // Takes the copy that the process has. Or else the first name that is found: in the Python
  // environment that stepwell is installed in, by the loader, or in a CUDA Toolkit.
  explicit NvidiaLibrary(const std::vector<Name>& names);

  [[nodiscard]] void* find(const char* function);

  // Empty if none was loaded.
  [[nodiscard]] const std::string& path() const { return path_; }

  // Empty if it is loaded, and had every function.
  [[nodiscard]] const std::string& failure() const { return failure_; }

  [[nodiscard]] int functions() const { return functions_; }

 private:
  void* handle_ = nullptr;
  std::string path_;
  std::string failure_;
  int functions_ = 0;
};

// Declared without NVIDIA's headers: enumerations are ints, and handles are `void*`.
// tests/gpu/headers/ compares each with its real declaration.
template <typename Signature>
struct NvidiaFunction;

template <typename Result, typename... Parameters>
struct NvidiaFunction<Result(Parameters...)> {
  NvidiaFunction(NvidiaLibrary& library, const char* symbol)
      : name(symbol), address(reinterpret_cast<decltype(address)>(library.find(symbol))) {}

  Result operator()(Parameters... arguments) const { return address(arguments...); }

  const char* name;
  Result (*address)(Parameters...);
};

}  // namespace stepwell
