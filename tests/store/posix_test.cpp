#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <fstream>

#include "base/machine.h"
#include "base/page_buffer.h"
#include "storage/stores/store.h"
#include "tests/store/system_calls.h"
#include "tests/support/helpers.h"

namespace stepwell::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;
using Created = Store::Created;
using Lines = std::vector<std::string>;

class Posix : public testing::Test {
 protected:
  // The calls that decide what survives a power cut, as far up as the temporary folder.
  Lines trace(const std::function<void()>& action) {
    Lines lines;
    const SystemCallHook hook([&](const SystemCall& call) {
      const bool temporary = is_temporary(call);
      if (call.path.starts_with(base.string()) &&
          (call.name == "fsync" || call.name == "link" || call.name == "rename" ||
           (temporary && (call.name == "write" || call.name == "close")))) {
        const std::string path = fs::path(call.path).lexically_relative(base);
        lines.push_back(call.name + " " + (temporary ? "temporary" : path));
      }
      return call.perform();
    });
    action();
    return lines;
  }

  static bool is_temporary(const SystemCall& call) { return call.path.ends_with("-tmp"); }

  // Fails the first `times` calls of that name below the run's folder. With `happens`, the kernel
  // does the work all the same.
  SystemCallHook failing(std::string name, int number, int times, bool happens = false) {
    failures = 0;
    return SystemCallHook([=, this, name = std::move(name)](const SystemCall& call) {
      const bool hit = call.name == name && call.path.starts_with(root.string()) &&
                       (name != "close" || is_temporary(call)) && failures < times;
      if (!hit) return call.perform();
      ++failures;
      if (happens) call.perform();
      return fail_with(number);
    });
  }

  // Temporary files too.
  Lines files_on_disk() {
    Lines names;
    for (const auto& entry : fs::recursive_directory_iterator(base)) {
      if (!entry.is_directory()) names.push_back(entry.path().lexically_relative(root));
    }
    std::sort(names.begin(), names.end());
    return names;
  }

  void write(std::string_view key, std::string_view content) {
    store->write(key, MemorySource(bytes_of(content)));
  }

  static constexpr int kAlways = 1000;

  TempFolder folder;
  fs::path base = fs::canonical(folder.path());
  fs::path root = base / "new/run";
  Env env = Env::system();
  std::shared_ptr<Store> store = open_store(root.string(), env);
  int failures = 0;
};

TEST_F(Posix, CreateSyncsDataThenTheNameThenEveryFolderAboveOnce) {
  EXPECT_THAT(
      trace([&] { (void)store->create("log/1", "x"); }),
      ElementsAre("write temporary", "fsync temporary", "close temporary", "link new/run/log/1",
                  "fsync new/run/log", "fsync new/run", "fsync new", "fsync ."));
  EXPECT_THAT(trace([&] { (void)store->create("log/2", "x"); }),
              ElementsAre("write temporary", "fsync temporary", "close temporary",
                          "link new/run/log/2", "fsync new/run/log"));
  EXPECT_THAT(files_on_disk(), ElementsAre("log/1", "log/2"));
}

TEST_F(Posix, WriteSyncsFoldersThatSomeoneElseMade) {
  fs::create_directories(root / "steps/a/state");
  EXPECT_THAT(trace([&] { write("steps/a/state/s", "x"); }),
              ElementsAre("write temporary", "fsync temporary", "close temporary",
                          "rename new/run/steps/a/state/s", "fsync new/run/steps/a/state",
                          "fsync new/run/steps/a", "fsync new/run/steps", "fsync new/run",
                          "fsync new", "fsync ."));
}

TEST_F(Posix, AFolderThatWasRemovedAndMadeAgainIsSyncedAgain) {
  write("steps/a/s", "x");
  fs::remove_all(root / "steps/a");
  fs::create_directory(root / "steps/a");
  EXPECT_THAT(trace([&] { store->sync("steps/a"); }),
              ElementsAre("fsync new/run/steps/a", "fsync new/run/steps"));
}

TEST_F(Posix, PutSyncsNothing) {
  EXPECT_THAT(trace([&] { store->put("live/a", "x"); }),
              ElementsAre("write temporary", "close temporary", "rename new/run/live/a"));
}

TEST_F(Posix, ALinkOrRenameThatWorksButReportsFailureCounts) {
  for (const int number : {EEXIST, EIO}) {
    const auto hook = failing("link", number, 1, true);
    EXPECT_THAT(store->create(std::to_string(number), "x"), Created::kYes);
    EXPECT_EQ(failures, 1);
  }
  const auto hook = failing("rename", ENOENT, kAlways, true);
  write("shard", "x");
  EXPECT_EQ(failures, 1);
  EXPECT_EQ(files_on_disk().size(), 3);
}

TEST_F(Posix, NothingIsKeptOrRetriedAfterAFailedWriteSyncOrClose) {
  for (const std::string call : {"write", "fsync", "close"}) {
    const auto named = [&](const auto& action) {
      const auto hook = failing(call, EIO, 1, true);
      return throws(ErrorCode::kStorage, {store->url("d/a"), host_name(), "Input/output", call},
                    action);
    };
    EXPECT_TRUE(named([&] { return store->create("d/a", "x"); }));
    EXPECT_TRUE(named([&] { write("d/a", "x"); }));
    EXPECT_THAT(files_on_disk(), IsEmpty());
  }
}

TEST_F(Posix, AFailedFolderSyncFailsTheCallAndIsNotRemembered) {
  {
    const SystemCallHook hook([&](const SystemCall& call) {
      return call.name == "fsync" && call.path == root ? fail_with(EIO) : call.perform();
    });
    EXPECT_TRUE(throws(ErrorCode::kStorage, {"fsync"}, [&] { return store->create("log/1", ""); }));
  }
  EXPECT_THAT(trace([&] { store->sync("log"); }), testing::Contains("fsync new/run"));
}

TEST_F(Posix, CausesGetTheirCodes) {
  struct Case {
    const char* call;
    int number;
    ErrorCode code;
    const char* words;
  };
  for (const Case& given : {Case{"write", ENOSPC, ErrorCode::kNoSpace, "disk is full"},
                            Case{"fsync", EDQUOT, ErrorCode::kNoSpace, "quota"},
                            Case{"mkdir", EROFS, ErrorCode::kDenied, "Read-only"},
                            Case{"open", EACCES, ErrorCode::kDenied, "permissions"},
                            Case{"open", EPERM, ErrorCode::kDenied, "permissions"},
                            Case{"open", ESTALE, ErrorCode::kStorage, "Stale"},
                            Case{"link", EPERM, ErrorCode::kUnsupported, "s3:// or gs://"},
                            Case{"link", ENOSYS, ErrorCode::kUnsupported, "no hard links"}}) {
    fs::remove_all(root);
    const auto hook = failing(given.call, given.number, kAlways);
    EXPECT_TRUE(throws(given.code, {given.words}, [&] { return store->create("log/1", "x"); }));
    EXPECT_TRUE(throws(given.code, {given.words}, [&] { probe_store(*store, env); }));
  }
  EXPECT_THAT(files_on_disk(), IsEmpty());
}

TEST_F(Posix, AFailureIsNeverTakenForAbsence) {
  write("d/a", "x");
  const auto hook = failing("open", EIO, kAlways);
  EXPECT_TRUE(throws(ErrorCode::kStorage, {}, [&] { return store->read("d/a", 1); }));
  EXPECT_TRUE(throws(ErrorCode::kStorage, {}, [&] { return store->size("d/a"); }));
  EXPECT_TRUE(throws(ErrorCode::kStorage, {}, [&] { return store->list("d", {}); }));
  EXPECT_TRUE(throws(ErrorCode::kStorage, {}, [&] { return store->list("d", {true}); }));
  EXPECT_TRUE(throws(ErrorCode::kStorage, {}, [&] { store->remove({"d/a"}); }));
}

TEST_F(Posix, InterruptedAndShortCallsGoOnAndNoFileIsInherited) {
  bool interrupt = false;
  const SystemCallHook hook([&](const SystemCall& call) {
    if (call.name == "close" || call.name == "fcntl") return call.perform();
    EXPECT_TRUE(call.name != "open" || (call.flags & O_CLOEXEC) != 0) << call.path;
    if (call.count != nullptr) *call.count = std::min<std::size_t>(*call.count, 3);
    interrupt = !interrupt;
    return interrupt ? fail_with(EINTR) : call.perform();
  });
  EXPECT_EQ(store->create("d/a", "0123456789"), Created::kYes);
  write("d/b", "abcdefgh");
  EXPECT_EQ(store->read("d/a", kKiB), "0123456789");
  EXPECT_EQ(store->read("d/b", kKiB), "abcdefgh");
}

TEST_F(Posix, AStaleHandleIsOpenedAgain) {
  for (const std::string call : {"open", "write", "fsync", "link", "read"}) {
    const auto hook = failing(call, ESTALE, 1);
    EXPECT_EQ(store->create(call, "ab"), Created::kYes);
    EXPECT_EQ(store->read(call, kKiB), "ab");
    EXPECT_EQ(failures, 1);
  }
  const auto source = store->open("read");
  fs::remove(root / "read");
  write("read", "cd");
  std::array<std::byte, 2> got{};
  const auto hook = failing("read", ESTALE, 1);
  source->read_at(0, got);
  EXPECT_EQ(text_of(got), "cd");
  fs::remove(root / "read");
  failures = 0;
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"removed"}, [&] { source->read_at(0, got); }));
}

TEST_F(Posix, AFolderTidiedAwayAtAnyMomentIsMadeAgain) {
  const auto other = open_store(root.string(), env);
  for (int moment = 0, calls = 1; moment < calls; ++moment) {
    calls = 0;
    store = open_store(root.string(), env);
    const SystemCallHook hook([&](const SystemCall& call) {
      if (calls++ == moment) other->tidy("");
      return call.perform();
    });
    ASSERT_EQ(store->create("steps/a/state/x", "x"), Created::kYes) << moment;
    ASSERT_EQ(store->read("steps/a/state/x", 1), "x");
    fs::remove_all(root);
  }
}

TEST_F(Posix, OnAFullDiskPutOverwritesInPlace) {
  store->put("live/a", "a long value");
  const SystemCallHook hook([&](const SystemCall& call) {
    return call.name == "write" && is_temporary(call) ? fail_with(ENOSPC) : call.perform();
  });
  store->put("live/a", "short");
  EXPECT_EQ(store->read("live/a", kKiB), "short");
  EXPECT_TRUE(throws(ErrorCode::kNoSpace, {"live/b"}, [&] { store->put("live/b", "x"); }));
  EXPECT_THAT(files_on_disk(), ElementsAre("live/a"));
}

TEST_F(Posix, BigFilesGoDirectWhereAllowedAndBufferedElsewhere) {
  const PageBuffer buffer(4 * kMiB + 10);
  buffer.bytes().back() = std::byte{7};
  // The file system refuses O_DIRECT never, when it is asked for, or only at the write.
  const auto writes_when_refusing = [&](const std::string& refused) {
    Lines writes;
    bool direct = false;
    const SystemCallHook hook([&](const SystemCall& call) -> long {
      if (call.name == "fcntl" && is_temporary(call)) {
        if (refused == "fcntl") return fail_with(EINVAL);
        direct = (call.flags & O_DIRECT) != 0;
        return 0;
      }
      if (call.name != "write") return call.perform();
      if (direct && refused == "write") return fail_with(EINVAL);
      writes.push_back((direct ? "direct " : "buffered ") + std::to_string(*call.count));
      return call.perform();
    });
    store->write("shard", MemorySource(buffer.bytes()));
    EXPECT_TRUE(store->read("shard", kGiB) == text_of(buffer.bytes()));
    return writes;
  };
  EXPECT_THAT(writes_when_refusing(""), ElementsAre("direct 4194304", "buffered 10"));
  EXPECT_THAT(writes_when_refusing("fcntl"), ElementsAre("buffered 4194314"));
  EXPECT_THAT(writes_when_refusing("write"), ElementsAre("buffered 4194314"));
}

TEST_F(Posix, TheFileSizeLimitIsAnErrorNotASignal) {
  const PageBuffer buffer(5 * kMiB);
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small{10'000, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const auto result = throws(ErrorCode::kNoSpace, {"shard", "ulimit -f"},
                             [&] { store->write("shard", MemorySource(buffer.bytes())); });
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &before), 0);
  EXPECT_TRUE(result);
  EXPECT_THAT(files_on_disk(), IsEmpty());
}

TEST_F(Posix, OnlyNetworkFileSystemsHaveAnAbsenceLag) {
  const auto lag_on = [&](int type) {
    const SystemCallHook hook([&](const SystemCall& call) {
      const long result = call.perform();
      if (call.name == "statfs") static_cast<struct statfs*>(call.result)->f_type = type;
      return result;
    });
    return store->absence_lag();
  };
  EXPECT_EQ(lag_on(0xef53), Duration::zero());          // ext4
  EXPECT_EQ(lag_on(0x6969), std::chrono::seconds(65));  // NFS
}

TEST_F(Posix, MountOptionsSetHowLongCachesAreOutwaited) {
  fs::create_directories(base / "my nfs");
  fs::create_directory_symlink(base / "my nfs", base / "link");
  const auto linked = open_store((base / "link/runs/a").string(), env);
  const auto lags_with = [&](const std::string& options) {
    const std::string point = fs::canonical(base).string() + "/my\\040nfs";
    std::ofstream(base / "mounts") << "auto " << point << " autofs rw 0 0\n"
                                   << "nas:/a " << point << " nfs rw," << options << " 0 0\n"
                                   << "nas:/b " << point << "/run nfs nocto,acdirmax=9000 0 0\n"
                                   << "/dev/sda / ext4 rw 0 0\n";
    const SystemCallHook hook([&](const SystemCall& call) -> long {
      if (call.path == "/proc/self/mounts") return open((base / "mounts").c_str(), O_RDONLY);
      const long result = call.perform();
      if (call.name == "statfs") static_cast<struct statfs*>(call.result)->f_type = 0x6969;
      return result;
    });
    return std::pair(to_seconds(linked->absence_lag()), to_seconds(linked->change_lag()));
  };
  EXPECT_THAT(lags_with("vers=4.2,hard"), testing::Pair(65, 0));
  EXPECT_THAT(lags_with("acregmax=600,acdirmin=600,acdirmax=600"), testing::Pair(605, 0));
  EXPECT_THAT(lags_with("hard,nocto"), testing::Pair(65, 65));
  EXPECT_THAT(lags_with("acregmax=900,acdirmax=120,nocto"), testing::Pair(125, 905));
}

TEST_F(Posix, ACachedAbsenceEndsWhenItsFolderIsOpened) {
  write("log/1", "x");
  bool cached = true;
  const SystemCallHook hook([&](const SystemCall& call) {
    if (call.name == "open" && call.path == root / "log/") cached = false;
    return cached && call.path == root / "log/1" ? fail_with(ENOENT) : call.perform();
  });
  EXPECT_EQ(store->read("log/1", 1), "x");
}

TEST_F(Posix, WhatACrashLeavesIsHiddenAndTidied) {
  {
    const SystemCallHook hook([&](const SystemCall& call) {
      if (call.name == "close" && is_temporary(call)) {
        fs::copy(root / "steps", root / "crashed", fs::copy_options::recursive);
      }
      return call.perform();
    });
    write("steps/a/shard", "x");
  }
  ASSERT_EQ(files_on_disk().size(), 2);
  EXPECT_THAT(store->list("crashed/a", {}), IsEmpty());
  EXPECT_THAT(store->list("crashed", {.recursive = true}), IsEmpty());
  store->tidy("crashed");
  EXPECT_FALSE(fs::exists(root / "crashed"));
}

TEST_F(Posix, LinksNeverLeadAChangeOutsideTheRun) {
  write("steps/a/own", "x");
  fs::create_directories(base / "outside/empty");
  std::ofstream(base / "outside/file") << "kept";
  std::ofstream(base / "outside/.x.stepwell-tmp") << "kept";
  fs::create_directory_symlink(base / "outside", root / "steps/b");
  fs::create_symlink(base / "outside/file", root / "steps/a/linked");
  fs::create_symlink(base / "outside/file", root / "steps/a/replaced");

  EXPECT_EQ(store->read("steps/b/file", kKiB), "kept");
  EXPECT_EQ(store->list("steps", {.recursive = true}).size(), 3);
  EXPECT_THAT(store->list("steps/b", {.recursive = true}), IsEmpty());
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"steps/b is a symbolic link"},
                     [&] { write("steps/b/file", "x"); }));
  write("steps/a/replaced", "x");
  EXPECT_TRUE(throws(ErrorCode::kDenied, {"steps/b is a symbolic link"}, [&] {
    store->remove({"steps/b/file", "steps/a/linked", "steps/a/own", "steps/a/replaced"});
  }));
  for (const char* key : {"steps/b/empty", "steps/b", "steps"}) store->tidy(key);

  EXPECT_FALSE(fs::exists(root / "steps/a"));
  EXPECT_EQ(std::distance(fs::directory_iterator(base / "outside"), {}), 3);
  EXPECT_EQ(fs::file_size(base / "outside/file"), 4);
}

TEST_F(Posix, TheRunItselfMayBeALink) {
  fs::create_directories(root);
  fs::create_directory_symlink(root, base / "link");
  const auto linked = open_store((base / "link").string(), env);
  EXPECT_EQ(linked->create("log/1", "x"), Created::kYes);
  EXPECT_THAT(files_on_disk(), ElementsAre("log/1"));
  linked->remove({"log/1"});
  EXPECT_THAT(files_on_disk(), IsEmpty());
}

TEST_F(Posix, ANamedPipeBlocksNothing) {
  fs::create_directories(root);
  ASSERT_EQ(mkfifo((root / "pipe").c_str(), 0600), 0);
  EXPECT_EQ(store->read("pipe", kKiB), std::nullopt);
  EXPECT_THAT(store->list("", {}), IsEmpty());
}

TEST_F(Posix, TheProbeRefusesAStoreWhoseCreateOverwrites) {
  for (const bool admits : {true, false}) {
    const SystemCallHook hook([&](const SystemCall& call) {
      if (call.name != "link" || !fs::exists(call.path)) return call.perform();
      std::ofstream(call.path) << "second";
      return admits ? 0 : fail_with(EEXIST);
    });
    EXPECT_TRUE(throws(ErrorCode::kUnsupported, {root.string(), "ignores the precondition"},
                       [&] { probe_store(*store, env); }));
  }
  probe_store(*store, env);
  EXPECT_THAT(files_on_disk(), IsEmpty());
  EXPECT_EQ(std::distance(fs::recursive_directory_iterator(root), {}), 1);
}

}  // namespace
}  // namespace stepwell::test
