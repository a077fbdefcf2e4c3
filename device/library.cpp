#include "device/library.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <link.h>

#include <filesystem>

#include "base/machine.h"
#include "base/module_file.h"

namespace stepwell {
namespace {

// The package's copy comes first, as it does for PyTorch: whichever is loaded serves both.
std::vector<std::string> places_of(const NvidiaLibrary::Name& name) {
  if (name.package.empty()) return {name.file};
  const std::string packaged = find_module_file("../" + name.package + "/" + name.file).path;
  std::vector<std::string> places{name.file};
  if (!packaged.empty()) places.insert(places.begin(), packaged);
  const std::string toolkit = environment_variable("CUDA_HOME").value_or("/usr/local/cuda");
  places.push_back(toolkit + "/lib64/" + name.file);
  if (const auto home = environment_variable("NCCL_HOME")) {
    places.insert(places.end() - 1, *home + "/lib/" + name.file);
  }
  return places;
}

// Null if there is none, and then `failure` has the loader's first complaint.
void* open_first(const std::vector<NvidiaLibrary::Name>& names, std::string& failure) {
  for (const NvidiaLibrary::Name& name : names) {
    if (void* const loaded = dlopen(name.file.c_str(), RTLD_NOW | RTLD_NOLOAD)) return loaded;
  }
  for (const NvidiaLibrary::Name& name : names) {
    for (const std::string& place : places_of(name)) {
      if (void* const loaded = dlopen(place.c_str(), RTLD_NOW | RTLD_LOCAL)) return loaded;
      if (failure.empty()) failure = dlerror();
    }
  }
  return nullptr;
}

}  // namespace

NvidiaLibrary::NvidiaLibrary(const std::vector<Name>& names) {
  handle_ = open_first(names, failure_);
  if (handle_ == nullptr) return;
  failure_.clear();
  link_map* object = nullptr;
  dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&object));
  path_ = std::filesystem::path(object->l_name).lexically_normal();
}

void* NvidiaLibrary::find(const char* function) {
  ++functions_;
  void* const found = handle_ != nullptr ? dlsym(handle_, function) : nullptr;
  if (found == nullptr && failure_.empty()) {
    failure_ = fmt::format("{} is too old to have {}", path_, function);
  }
  return found;
}

}  // namespace stepwell
