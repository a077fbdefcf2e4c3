#include "transport/meeting/meeting_points.h"

#include <fcntl.h>
#include <netdb.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>

#include "base/env.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/machine.h"
#include "base/text.h"
#include "transport/control/interfaces.h"
#include "transport/launch_calls.h"
#include "transport/mpi/world.h"

namespace stepwell {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEveryRank = "Check that every rank starts, and makes the run";

MeetingPoint at_launch(const Invitation& launch, const std::string& job) {
  const auto ask = [launch, key = hash_text(job).hex()](const std::string& news) {
    EventLoop loop;
    return Requester(loop, launch, launch_greeting(kMeetingService, key + news), "`launch`",
                     kLaunchSilence)
        .receive(kLaunchSilence);
  };
  return {.post = [ask](const std::string& invitation) { ask("=" + to_hex(invitation)); },
          .read = [ask] { return from_hex(ask("")).value_or(""); },
          .place = "through `stepwell launch`",
          .advice = kEveryRank};
}

// Empty if the name is not known, as a pod's is not until it runs.
std::vector<std::string> numeric_addresses(const std::string& host) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &wanted, &first) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  std::set<std::string> found;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, text.data(), text.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      // Debian gives a host's own name 127.0.1.1, where nothing listens.
      found.insert(is_loopback(text.data()) ? "127.0.0.1" : text.data());
    }
  }
  return {found.begin(), found.end()};
}

bool agent_holds_port() { return environment_variable("TORCHELASTIC_USE_AGENT_STORE") == "True"; }

std::uint16_t master_port() {
  constexpr int kLastPort = 65535;
  const std::string text = environment_variable("MASTER_PORT").value_or("29500");
  const int port = whole_number(text).value_or(0);
  if (port < 1 || port > kLastPort) {
    throw invalid("MASTER_PORT is '{}'; it must be from 1 to {}", printable(text), kLastPort);
  }
  return static_cast<std::uint16_t>(agent_holds_port() ? (port % kLastPort) + 1 : port);
}

MeetingPoint at_address(const std::string& host, bool one_host) {
  const std::uint16_t port = master_port();
  const std::string name = replaced(replaced(host, "[", ""), "]", "");
  const auto read = [=] {
    const auto addresses = numeric_addresses(one_host ? "127.0.0.1" : name);
    return addresses.empty() ? "" : Invitation{host, addresses, port, kNoPostedSecret}.encode();
  };
  return {.read = read,
          .place = fmt::format("at {}:{}", printable(host), port),
          .advice = fmt::format("{}; that MASTER_ADDR names the host of rank 0; and that all have "
                                "the same STEPWELL_SECRET",
                                kEveryRank),
          .port = port};
}

// Some file systems ignore permissions, and in a shared folder anyone can take the name first.
bool is_private(const Descriptor& file) {
  struct stat status{};
  return fstat(file.get(), &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

// Returns why it failed, or else nothing.
std::string write_privately(const fs::path& path, const std::string& text) {
  const std::string draft = fmt::format("{}.{}", path.string(), Env::system().random_hex(8));
  std::string failure;
  if (const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
      !file) {
    return errno_text(errno);
  } else if (!is_private(file)) {
    failure = "a file there cannot be kept from other users";
  } else if (const int cause = write_fully(file.get(), text); cause != 0) {
    failure = errno_text(cause);
  }
  if (failure.empty() && rename(draft.c_str(), path.c_str()) != 0) failure = errno_text(errno);
  if (!failure.empty()) unlink(draft.c_str());
  return failure;
}

std::string read_privately(const fs::path& path) {
  constexpr std::size_t kLongest = 64 * kKiB;
  // Opening the folder makes NFS forget that the name was missing.
  const Descriptor folder(open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const Descriptor file(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (!file || !is_private(file)) return {};
  std::string text(kLongest, '\0');
  text.resize(std::max<ssize_t>(read(file.get(), text.data(), text.size()), 0));
  try {
    (void)Invitation::decode(text);
  } catch (const Error&) {
    return {};  // cut short by a crash, and about to be replaced
  }
  return text;
}

// In the home folder, and if the ranks do not all come to that, in the working folder too.
class InvitationFiles {
 public:
  explicit InvitationFiles(const std::string& job) {
    const std::string name = "meeting-" + hash_text(job).hex();
    if (const auto home = environment_variable("HOME")) {
      cache_ = fs::path(*home) / ".cache/stepwell";
      paths_.push_back(cache_ / name);
    }
    paths_.emplace_back("./.stepwell-" + name);
  }

  [[nodiscard]] std::string place() const {
    return fmt::format("through a file in {}the working folder",
                       cache_.empty() ? "" : cache_.string() + " or ");
  }

  void post(const std::string& invitation) {
    if (invitation.empty()) {
      for (const fs::path& path : paths_) unlink(path.c_str());
      return;
    }
    const bool first = !std::exchange(prepared_, true);
    if (first && make_cache()) remove_leftovers();
    std::vector<std::string> failures;
    for (const fs::path& path : paths_) {
      const std::string failure = write_privately(path, invitation);
      if (failure.empty() && first) return;
      if (!failure.empty()) failures.push_back(path.parent_path().string() + ": " + failure);
    }
    if (failures.size() < paths_.size()) return;
    throw invalid(
        "rank 0 cannot leave its address for the others ({}); use `stepwell launch`, or give all "
        "ranks MASTER_ADDR and one STEPWELL_SECRET",
        join(failures, "; "));
  }

  // The last, since a home that rank 0 does not share may hold an earlier attempt's.
  [[nodiscard]] std::string read() {
    if (!std::exchange(prepared_, true)) (void)make_cache();
    std::string found;
    for (const fs::path& path : paths_) {
      std::string text = read_privately(path);
      if (!text.empty()) found = std::move(text);
    }
    return found;
  }

 private:
  [[nodiscard]] bool make_cache() const {
    if (cache_.empty()) return false;
    mkdir(cache_.parent_path().c_str(), 0700);
    return mkdir(cache_.c_str(), 0700) == 0 || errno == EEXIST;
  }

  // Of jobs that were killed while they met.
  void remove_leftovers() const {
    const auto old = fs::file_time_type::clock::now() - std::chrono::days(2);
    std::error_code error;
    for (fs::directory_iterator next(cache_, error), end; next != end; next.increment(error)) {
      if (next->path().filename().string().starts_with("meeting-") &&
          next->last_write_time(error) < old && !error) {
        unlink(next->path().c_str());
      }
    }
  }

  fs::path cache_;
  std::vector<fs::path> paths_;
  bool prepared_ = false;
};

MeetingPoint in_files(const Launcher& launcher) {
  std::string job = launcher.job;
  // Such a job's name is unique on its own host only.
  if (launcher.one_host || job.find("=localhost\n") != std::string::npos ||
      job.find("=127.") != std::string::npos || job.find("=::1\n") != std::string::npos) {
    job += host_identity();
  }
  const auto files = std::make_shared<InvitationFiles>(job);
  const char* otherwise =
      launcher.by_address
          ? "give them all one STEPWELL_SECRET. To run this process alone, unset WORLD_SIZE"
          : "use `stepwell launch`, or give them all MASTER_ADDR and one STEPWELL_SECRET";
  // The shell of `srun --pty` is one task of its step.
  const char* in_shell = environment_variable("SLURM_PTY_PORT")
                             ? ". To run this process alone, unset SLURM_STEP_NUM_TASKS"
                             : "";
  return {.post = [files](const std::string& invitation) { files->post(invitation); },
          .read = [files] { return files->read(); },
          .place = files->place(),
          .advice = fmt::format("{}. If they share neither folder, {}{}", kEveryRank, otherwise,
                                in_shell),
          // Nothing else keeps a second job from having the same name.
          .port = launcher.by_address && !agent_holds_port() ? master_port() : std::uint16_t{0}};
}

}  // namespace

MeetingPoint meeting_point_for(const Launcher& launcher) {
  const std::string start =
      launcher.job + environment_variable("STEPWELL_LAUNCH_TOKEN").value_or("");
  if (!launcher.by_address && !start.empty()) {
    if (const auto launch = launch_invitation()) return at_launch(*launch, start);
  }
  const std::optional<std::string> address = environment_variable("MASTER_ADDR");
  if (address && !shared_secret().empty()) return at_address(*address, launcher.one_host);
  if (!launcher.job.empty()) return in_files(launcher);
  throw invalid(
      "{} started this process, but does not name its job, so the ranks cannot find each other "
      "without MPI; give them all MASTER_ADDR and one STEPWELL_SECRET",
      launcher.name);
}

}  // namespace stepwell
