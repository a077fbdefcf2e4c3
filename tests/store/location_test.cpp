#include <pwd.h>
#include <unistd.h>

#include <fstream>

#include "base/machine.h"
#include "storage/stores/store.h"
#include "tests/support/helpers.h"

namespace stepwell::test {
namespace {

namespace fs = std::filesystem;

std::string resolved(const std::string& location) {
  return open_store(location, Env::system())->url("");
}

testing::AssertionResult refused(const std::string& location, std::string_view words) {
  return throws(ErrorCode::kInvalid, {words}, [&] { return resolved(location); });
}

TEST(Locations, FoldersBecomeAbsolutePaths) {
  const fs::path here = fs::current_path();
  EXPECT_EQ(resolved("runs/my run"), here / "runs/my run");
  EXPECT_EQ(resolved("./runs//a/./"), here / "runs/a");
  EXPECT_EQ(resolved("."), here);
  EXPECT_EQ(resolved("lr:0.1/12:30"), here / "lr:0.1/12:30");
  EXPECT_EQ(resolved("s3/gs"), here / "s3/gs");
  EXPECT_EQ(resolved("/no-such/run///"), "/no-such/run");
  EXPECT_EQ(resolved("file:///no-such/my%20run/100%/"), "/no-such/my run/100%");
  EXPECT_EQ(resolved("FILE://localhost/no-such/a"), "/no-such/a");
  EXPECT_EQ(resolved("file:/no-such/a"), "/no-such/a");
}

TEST(Locations, ATildeIsAHomeFolder) {
  const auto home = environment_variable("HOME");
  const passwd* user = getpwuid(getuid());
  if (!home || user == nullptr) GTEST_SKIP() << "skipped: this user has no home folder";
  EXPECT_EQ(resolved("~/runs/a"), (fs::path(*home) / "runs/a").lexically_normal());
  EXPECT_EQ(resolved(std::string("~") + user->pw_name + "/a"), fs::path(user->pw_dir) / "a");
  EXPECT_TRUE(refused("~no-such-user/a", "unknown user"));
}

TEST(Locations, DotDotAfterALinkMeansWhatItDoesToTheKernel) {
  const TempFolder folder;
  fs::create_directories(folder.path() / "real/inner");
  fs::create_directory_symlink(folder.path() / "real/inner", folder.path() / "link");
  EXPECT_EQ(resolved(folder.path() / "link/../run"), fs::canonical(folder.path()) / "real/run");
}

TEST(Locations, SlipsAreRefusedWithTheFix) {
  for (const char* empty : {"", "  "}) EXPECT_TRUE(refused(empty, "is empty"));
  for (const char* windows :
       {R"(C:\runs\a)", "c:/runs", "D:", R"(\\server\share)", R"(runs\a)", "file:///C:/runs"}) {
    EXPECT_TRUE(refused(windows, "Windows path")) << windows;
  }
  for (const char* typo : {"s3:/b/p", "s3:b/p", "S3//b/p", "/work/s3:/b/p"}) {
    EXPECT_TRUE(refused(typo, "write s3://b/p")) << typo;
  }
  EXPECT_TRUE(refused("gs:bucket", "write gs://bucket"));
  EXPECT_TRUE(refused("s3a://b/p", "write s3://"));
  EXPECT_TRUE(refused("gcs://b/p", "write gs://"));
  EXPECT_TRUE(refused("hdfs://b/p", "unknown scheme"));
  EXPECT_TRUE(refused("https://b/p", "AWS_ENDPOINT_URL"));
  EXPECT_TRUE(refused("node07:/data/run", "another host"));
  EXPECT_TRUE(refused("file://runs/a", "three slashes"));
  EXPECT_TRUE(refused("runs/a\r", "control character"));
}

TEST(Locations, ARefusalRepeatsNoSecret) {
  EXPECT_TRUE(refused("https://me:secret@host/run?signature=secret", "'https://...@host/run?...'"));
}

TEST(Locations, AFileIsRefusedAndOpeningMakesNothing) {
  const TempFolder folder;
  std::ofstream(folder.path() / "config.yaml") << "run: a";
  EXPECT_TRUE(refused(folder.path() / "config.yaml", "is a file"));
  EXPECT_TRUE(refused(folder.path() / "config.yaml/run", "config.yaml, which is a file"));
  EXPECT_FALSE(fs::exists(resolved(folder.path() / "run")));
}

}  // namespace
}  // namespace stepwell::test
