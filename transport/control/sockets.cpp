#include "transport/control/sockets.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>

namespace stepwell {
namespace {

// By descriptor. One that has been closed and used again has another identity.
struct OwnSockets {
  std::mutex mutex;
  std::map<int, std::pair<dev_t, ino_t>> identities;
};

// Never destroyed, as threads may outlive the static objects.
OwnSockets& own_sockets() {
  static auto* const sockets = new OwnSockets;
  return *sockets;
}

std::pair<dev_t, ino_t> identity_of_descriptor(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return {};
  return {status.st_dev, status.st_ino};
}

// The numbers stay taken, since the child's copies of their owners may yet close them.
void drop_sockets_in_child() {
  const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
  for (const auto& [descriptor, identity] : own_sockets().identities) {
    if (identity_of_descriptor(descriptor) == identity) dup3(nothing, descriptor, O_CLOEXEC);
  }
  ::close(nothing);
  own_sockets().mutex.unlock();
}

}  // namespace

void keep_from_children(int descriptor) {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { own_sockets().mutex.lock(); }, [] { own_sockets().mutex.unlock(); },
                     drop_sockets_in_child);
  const std::lock_guard lock(own_sockets().mutex);
  own_sockets().identities[descriptor] = identity_of_descriptor(descriptor);
}

}  // namespace stepwell
