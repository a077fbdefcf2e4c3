// What copies need of the log and of retention. The commands' own tests are in tests/e2e/.
#include "tools/copy/copy.h"

#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/seal.h"
#include "tests/log/fixture.h"

namespace stepwell::test {
namespace {

class CopyTest : public RunFixture {
 protected:
  CopyResult copy(const std::string& which = "") {
    return copy_run(location, destination, {.which = which, .log = sink});
  }

  // Saves a step that also has the side file of `holder`, under another name.
  CheckpointId save_sharing(Job& job, std::int64_t step, const CheckpointId& holder) {
    const CheckpointId id = job.write(step).id;
    Manifest manifest = CheckpointReader(store, env, id, "").manifest();
    const std::string shared = holder.folder() + "/vocabulary.txt";
    store->put(shared, "words");
    manifest.files.push_back(hash_file(shared, FileEntry::Role::kSide, bytes_of("words")));
    const std::string text = encode_manifest(manifest).text;
    store->put(id.folder() + "/manifest.json", text);
    publish_checkpoint(job.log, publish_entry(manifest, text, 0));
    return id;
  }

  std::string destination = folder.path() / "copy";
};

TEST_F(CopyTest, OnlyACopyCanRenewACopysClaim) {
  Job& job = start_job();
  const CheckpointId saved = job.save(1);
  const entry::Claim by_job = *read_state().claim;
  copy();
  const RunState state = RunLog(open_store(destination, env), env).refresh();
  ASSERT_TRUE(state.is_copy());
  EXPECT_FALSE(state.forbids(*state.claim));
  EXPECT_TRUE(state.forbids(by_job));
  EXPECT_TRUE(read_state().forbids(*state.claim));

  RunState renewed = state;
  renewed.apply({state.sequence + 1, 0, *state.claim, {}});
  EXPECT_THAT(renewed.former_owners, IsEmpty());
  EXPECT_EQ(renewed.settled, saved);
}

TEST_F(CopyTest, WhatACopyMayYetBringIsNotGarbage) {
  Job& job = start_job();
  job.save(2);
  job.finish();
  copy();
  const RunState state = RunLog(open_store(destination, env), env).refresh();
  ASSERT_TRUE(state.finish);
  EXPECT_TRUE(state.is_dead({1, job.owner, 1}));
  EXPECT_FALSE(state.is_dead({3, job.owner, 1}));
}

TEST_F(CopyTest, SharedFilesComeAlongWithoutTheirCheckpoint) {
  Job& job = start_job();
  const CheckpointId holder = job.save(1);
  save_sharing(job, 2, holder);
  copy("latest");
  const CheckpointId third = save_sharing(job, 3, holder);
  EXPECT_THAT(copy("latest").copied, ElementsAre(third.str()));
  RunReader reader(destination);
  reader.collect();
  const Verification found = reader.verify();
  EXPECT_EQ(found.checkpoints, 2);
  EXPECT_THAT(found.problems, IsEmpty());
}

}  // namespace
}  // namespace stepwell::test
