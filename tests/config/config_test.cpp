#include "tools/config/config.h"

#include <fstream>
#include <random>

#include "tests/support/helpers.h"

namespace stepwell::config {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using Words = std::vector<std::string>;

constexpr const char* kMinimal = R"(run: runs/a
data:
  train: {inputs: x.npy, labels: y.npy}
train: {epochs: 2}
)";

constexpr const char* kFull = R"(run: s3://bucket/a
seed: 7
data:
  train: {inputs: x.npy, labels: /data/y.npy}
  test: {inputs: "a \"b\"\\ #.npy", labels: ü.npy}
  validation: 0.1
model: {kind: mlp, hidden: [64, 32]}
optimizer: {kind: adamw, lr: 0.003, betas: [0.8, 0.99], eps: 1e-6, weight_decay: 0.1, clip_norm: 2,
            schedule: cosine, warmup: 0.5 epochs, min_lr: 1e-5}
device: cpu
train: {epochs: 10, batch: 100, lanes: 5, reduce: fast, rebalance: false, threads: 2,
        max_time: 1h30m, stop_signal: USR2}
checkpoint: {every: 2 epochs, shards: 1, max_failures: 9, retry_after: 250 ms, compare: all}
keep: {last: 3, every: 5000 steps, best: {metric: accuracy, mode: max, evaluator: val},
       evaluators: [val, other], unscored: 4, grace: 2 min}
timeouts: {rank: 1 s, owner: 2 s, start: 3 s, save: 4 s, writer: 5}
sweep: {optimizer.lr: [0.001, 0.003], seed: [1, 2]}
)";

class ConfigTest : public testing::Test {
 protected:
  [[nodiscard]] Config load(const std::string& yaml, const Words& overrides = {}) const {
    std::ofstream(folder.path() / "c.yaml", std::ios::binary) << yaml;
    return load_config(folder.path() / "c.yaml", overrides);
  }
  [[nodiscard]] RunOptions options(const Words& overrides) const {
    return run_options(load(kMinimal, overrides), 100);
  }
  [[nodiscard]] testing::AssertionResult refused(const std::string& yaml,
                                                 std::initializer_list<std::string_view> words,
                                                 const Words& overrides = {}) const {
    return test::throws(ErrorCode::kInvalid, words, [&] { return load(yaml, overrides); });
  }
  [[nodiscard]] testing::AssertionResult refused_line(
      const std::string& line, std::initializer_list<std::string_view> words) const {
    return refused(kMinimal + line, words);
  }

  test::TempFolder folder;
};

TEST_F(ConfigTest, EveryKeyReachesItsOption) {
  const Config config = load(kFull);
  EXPECT_EQ(
      std::tie(config.seed, config.validation, config.batch, config.threads, config.stop_signal),
      std::tuple(7U, 0.1, 100, 2, "USR2"));
  EXPECT_THAT(config.hidden, ElementsAre(64, 32));

  const models::OptimizerOptions o = optimizer_options(config, 40);
  EXPECT_EQ(std::tie(o.lr, o.beta1, o.beta2, o.eps, o.weight_decay, o.clip_norm),
            std::tuple(0.003, 0.8, 0.99, 1e-6, 0.1, 2));
  EXPECT_EQ(std::tie(o.warmup_steps, o.decay_end, o.min_lr), std::tuple(20, 400, 1e-5));

  const RunOptions run = run_options(config, 40);
  EXPECT_EQ(std::tie(run.location, run.steps, run.max_time),
            std::tuple("s3://bucket/a", 400, 90min));
  EXPECT_EQ(std::tie(run.gradients.lanes, run.gradients.reduce, run.gradients.rebalance),
            std::tuple(5, Reduce::kFast, false));
  const CheckpointOptions& c = run.checkpoint;
  EXPECT_EQ(std::tie(c.every_steps, c.shards, c.max_failures, c.retry_after, c.compare_all),
            std::tuple(80, 1, 9, 250ms, true));
  EXPECT_EQ(run.keep,
            (Keep{3, 5000, Best{"accuracy", Best::Mode::kMax, "val"}, {"val", "other"}, 4, 2min}));
  const Timeouts& t = run.timeouts;
  EXPECT_EQ(std::tie(t.rank, t.owner, t.start, t.save, t.writer), std::tuple(1s, 2s, 3s, 4s, 5s));
}

TEST_F(ConfigTest, DefaultsKeepEverythingAndSaveEachEpoch) {
  const RunOptions run = options({});
  EXPECT_EQ(run.keep, Keep());
  EXPECT_EQ(run.checkpoint.every_steps, 100);
  EXPECT_EQ(optimizer_options(load(kMinimal), 100).decay_end, 0);
  for (const std::string name : {"train_loss", "Loss", "perplexity", "val_error", "top1-err"}) {
    EXPECT_EQ(options({"keep.best.metric=" + name}).keep.best->mode, Best::Mode::kMin) << name;
  }
  for (const std::string name : {"accuracy", "f1", "soccer"}) {
    EXPECT_EQ(options({"keep.best.metric=" + name}).keep.best->mode, Best::Mode::kMax) << name;
  }
}

TEST_F(ConfigTest, ReadsLengthsAndNumbersAsPeopleWriteThem) {
  for (const std::string every :
       {"500", "500 steps", "500Steps", "5 epochs", "5e2", "5_00", "'500'"}) {
    EXPECT_EQ(options({"checkpoint.every=" + every}).checkpoint.every_steps, 500) << every;
  }
  const CheckpointOptions timed = options({"checkpoint.every=10 min"}).checkpoint;
  EXPECT_EQ(std::tie(timed.every_steps, timed.every_time), std::tuple(0, 10min));
  EXPECT_EQ(options({"train.steps=10_000"}).steps, 10'000);
  EXPECT_EQ(options({"keep.last=ALL"}).keep.last, Keep::kAll);
  EXPECT_EQ(
      options({"optimizer.lr=1e-3", "optimizer.kind=AdamW", "model.hidden=[256.0, +128]"}).identity,
      options({}).identity);
}

TEST_F(ConfigTest, ReadsFilesAsEditorsSaveThem) {
  std::string crlf, cr, little = "\xFF\xFE", big = "\xFE\xFF";
  for (const char c : std::string(kMinimal) + "seed: 3\n") {
    crlf += c == '\n' ? "\r\n" : std::string(1, c);
    cr += c == '\n' ? '\r' : c;
    little += {c, '\0'};
    big += {'\0', c};
  }
  const Settings expected = load(kMinimal, {"seed=3"}).resolved;
  for (const std::string& text : {crlf, cr, "\xEF\xBB\xBF" + crlf, little, big, little.substr(2),
                                  "---\n" + crlf + "\t\n...\n---\n"}) {
    EXPECT_EQ(load(text).resolved, expected) << testing::PrintToString(text);
  }
}

TEST_F(ConfigTest, PathsStartAtTheFileOrAtTheWorkingDirectory) {
  const Config config = load(kMinimal, {"data.train.labels=my data: [1] #2.npy", "run=~/a b"});
  EXPECT_EQ(config.train_files.inputs, folder.path() / "x.npy");
  EXPECT_EQ(config.train_files.labels, std::filesystem::current_path() / "my data: [1] #2.npy");
  EXPECT_THAT(config.run.location,
              testing::AllOf(testing::StartsWith("/"), testing::EndsWith("/a b")));
  EXPECT_EQ(load(kMinimal).run.location, "runs/a");
  EXPECT_TRUE(refused(kMinimal, {"Windows"}, {"data.train.inputs=C:\\data\\x.npy"}));
  EXPECT_TRUE(refused(kMinimal, {"a local file"}, {"data.train.inputs=s3://b/x.npy"}));
  EXPECT_TRUE(refused(kMinimal, {"home folder"}, {"run=~no-such-user/a"}));
}

TEST_F(ConfigTest, OverridesMergeUnsetAndRepeat) {
  const Config config =
      load(kFull, {"keep={last: 1}", "keep.best=null", "seed=1", "seed=2", "model.hidden=[]"});
  EXPECT_EQ(std::tie(config.run.keep.last, config.run.keep.unscored, config.seed),
            std::tuple(1, 4, 2U));
  EXPECT_FALSE(config.run.keep.best);
  EXPECT_TRUE(config.hidden.empty());
  EXPECT_TRUE(refused(kMinimal, {"'steps'", "quote"}, {"checkpoint.every=500", "steps"}));
  EXPECT_TRUE(refused(kMinimal, {"key=null"}, {"seed="}));
  EXPECT_TRUE(refused(kMinimal, {"argument 'model.hidden=[64,'"}, {"model.hidden=[64,"}));
}

TEST_F(ConfigTest, StepsWinOverEpochsWithAWarningIfThatSurprises) {
  const Config config = load(kMinimal + std::string("train.steps: 7\n"), {"train.epochs=5"});
  EXPECT_EQ(run_options(config, 100).steps, 7);
  EXPECT_THAT(config.warnings, ElementsAre(testing::HasSubstr("train.steps=null")));
}

TEST_F(ConfigTest, AnotherOptimizersKeysAreRefusedUnlessTheKindWasOverridden) {
  const Config sgd =
      load(kFull, {"optimizer.kind=sgd", "optimizer.schedule=constant", "optimizer.nesterov=yes"});
  EXPECT_TRUE(sgd.optimizer.nesterov);
  EXPECT_FALSE(sgd.resolved.contains("optimizer.betas"));
  EXPECT_EQ(load(kMinimal, {"optimizer.kind=sgd"}).optimizer.weight_decay, 0);
  EXPECT_TRUE(refused_line("optimizer: {momentum: 0.5}", {"line 5", "optimizer.kind: sgd"}));
  EXPECT_TRUE(refused(kMinimal, {"optimizer.schedule: cosine"}, {"optimizer.min_lr=0"}));
}

TEST_F(ConfigTest, IdentityIsWhatTheRunTrains) {
  const RunOptions base = options({});
  for (const char* change : {"seed=2", "train.batch=1", "train.lanes=1", "data.validation=0.5",
                             "model.hidden=4", "optimizer.lr=1", "optimizer.warmup=5"}) {
    EXPECT_NE(options({change}).identity, base.identity) << change;
  }
  for (const char* change : {"train.epochs=9", "train.steps=9", "checkpoint.every=3", "keep.last=1",
                             "train.reduce=fast", "train.threads=2", "timeouts.rank=5"}) {
    EXPECT_EQ(options({change}).identity, base.identity) << change;
    EXPECT_NE(options({change}).config, base.config) << change;
  }
  const RunOptions moved =
      options({"data.train.inputs=z", "data.test={inputs: a, labels: b}", "run=b"});
  EXPECT_EQ(std::tie(moved.identity, moved.config), std::tie(base.identity, base.config));
}

TEST_F(ConfigTest, CosineEndsWithTheRunUnlessTold) {
  const auto end = [&](const Words& overrides) {
    return optimizer_options(load(kFull, overrides), 40).decay_end;
  };
  EXPECT_EQ(end({"train.epochs=20"}), 800);
  EXPECT_EQ(end({"train.epochs=20", "optimizer.decay_until=10 epochs"}), 400);
  EXPECT_TRUE(test::throws(ErrorCode::kInvalid, {"optimizer.warmup"},
                           [&] { return end({"optimizer.decay_until=5"}); }));
}

TEST_F(ConfigTest, TheSavedFormReadsBackTheSame) {
  for (const Config& config :
       {load(kFull), load(kMinimal),
        load(kFull, {"optimizer.kind=sgd", "checkpoint.every=1 ms", "data.train.inputs=a\n\tb"})}) {
    const Config again = parse_saved_config(saved_config(config) + "newer.key: 1\n", {});
    EXPECT_EQ(again.resolved, config.resolved);
    EXPECT_EQ(again.train_files.inputs, config.train_files.inputs);
    EXPECT_EQ(again.test_files.inputs, config.test_files.inputs);
  }
  EXPECT_NO_THROW(check_data_overrides({"data.test.inputs=a"}));
  EXPECT_TRUE(test::throws(ErrorCode::kInvalid, {"comes from the run"},
                           [] { check_data_overrides({"data.validation=0.5"}); }));
}

TEST_F(ConfigTest, NamesAnUnknownKeysLineAndNeighbour) {
  EXPECT_TRUE(refused_line("optimizer:\n  lrr: 1",
                           {"c.yaml, line 6", "'optimizer.lrr'", "'optimizer.lr'?"}));
  EXPECT_TRUE(refused_line("optimiser: {lr: 1}", {"line 5", "'optimizer'?"}));
  EXPECT_TRUE(refused_line("lanes: 4", {"'train.lanes'?"}));
  EXPECT_TRUE(refused_line("Seed: 4", {"'seed'?"}));
  EXPECT_TRUE(refused_line("model: {kind:mlp}", {"space after the colon"}));
  EXPECT_TRUE(refused(kMinimal, {"argument", "'train.batch'?"}, {"train.batch_size=4"}));
}

TEST_F(ConfigTest, RefusesDuplicates) {
  EXPECT_TRUE(refused_line("train: {batch: 4}", {"line 5", "duplicate key 'train'", "line 4"}));
  EXPECT_TRUE(
      refused_line("train.epochs: 4", {"line 5", "duplicate key 'train.epochs'", "line 4"}));
  EXPECT_TRUE(refused_line("---\nseed: 2", {"line 6", "second YAML document"}));
}

TEST_F(ConfigTest, RefusesWrongTypesAndRanges) {
  for (const std::string word : {"seed=-1",
                                 "seed=1.5",
                                 "seed=1e30",
                                 "train.batch=0",
                                 "train.batch=1,000",
                                 "train.lanes=[1]",
                                 "optimizer.lr=0",
                                 "optimizer.lr=nan",
                                 "optimizer.lr=0,001",
                                 "optimizer.betas=[0.9]",
                                 "optimizer.betas=[0.9, 1]",
                                 "optimizer.kind=adam",
                                 "optimizer.warmup=1 min",
                                 "data.validation=1",
                                 "model.hidden=[4, 0]",
                                 "model.hidden={a: 1}",
                                 "checkpoint.every=0",
                                 "checkpoint.every=1.5",
                                 "checkpoint.every=often",
                                 "checkpoint.every=-1 epoch",
                                 "keep.last=0",
                                 "keep.evaluators=[[a]]",
                                 "timeouts.rank=0",
                                 "timeouts.rank=5 parsecs",
                                 "train.rebalance=maybe",
                                 "train.max_time=1:30:00"}) {
    EXPECT_TRUE(refused(kMinimal, {word.substr(0, word.find('=')) + " must be"}, {word})) << word;
  }
  EXPECT_TRUE(refused_line("keep: 3", {"line 5", "is a section", "keep.last"}));
  EXPECT_TRUE(refused_line("transport: nccl", {"only with `device: cuda`"}));
  EXPECT_TRUE(refused_line("keep: {best: {metric: test_accuracy}}", {"test split"}));
}

TEST_F(ConfigTest, SaysWhatIsMissing) {
  EXPECT_TRUE(refused("# nothing\n", {"is empty"}));
  EXPECT_TRUE(refused("- a\n", {"not a map"}));
  EXPECT_TRUE(refused(kMinimal, {"run is missing"}, {"run=null"}));
  EXPECT_TRUE(refused(kMinimal, {"train.epochs or train.steps"}, {"train=null"}));
  EXPECT_TRUE(refused(kMinimal, {"data.test.labels is missing"}, {"data.test.inputs=a"}));
  EXPECT_TRUE(refused(kMinimal, {"keep.best.metric is missing"}, {"keep.best.mode=max"}));
  EXPECT_TRUE(test::throws(ErrorCode::kInvalid, {"No such file"},
                           [&] { return load_config(folder.path() / "no", {}); }));
  EXPECT_TRUE(test::throws(ErrorCode::kInvalid, {"Is a directory"},
                           [&] { return load_config(folder.path(), {}); }));
}

TEST_F(ConfigTest, RefusesBadSyntaxAndWhatIsPastTheLimits) {
  EXPECT_TRUE(refused_line("keep:\n\tlast: 1", {"line 6", "tabs"}));
  EXPECT_TRUE(refused_line("keep: {last: 1", {"not valid YAML"}));
  EXPECT_TRUE(refused_line("seed:\u00A01", {"line 5", "no-break space"}));
  EXPECT_TRUE(refused_line("```", {"line 5", "Markdown"}));
  EXPECT_TRUE(refused(", a", {"not valid YAML"}));
  EXPECT_TRUE(refused_line(std::string(kMaxConfigBytes, '#'), {"limit of 1.0 MiB"}));
  EXPECT_TRUE(
      refused_line("sweep: " + std::string(5000, '[') + std::string(5000, ']'), {"16 levels"}));
  EXPECT_TRUE(refused_line("sweep: &a [*a]", {"its own anchor"}));
  std::string bomb = "sweep:\n  0: &a0 [x, x]\n";
  for (int i = 1; i < 60; ++i) {
    const std::string name = std::to_string(i), before = "*a" + std::to_string(i - 1);
    bomb.append("  ")
        .append(name)
        .append(": &a")
        .append(name)
        .append(" [")
        .append(before)
        .append(", ")
        .append(before)
        .append("]\n");
  }
  EXPECT_TRUE(refused_line(bomb, {"100000 values"}));
}

TEST_F(ConfigTest, ADamagedFileIsReadOrRefusedAndNothingElse) {
  constexpr std::string_view kCharacters = "{}[],:&*!|>'\"%@`#-? \n\t\\0\xff";
  std::mt19937 random(1);
  int refusals = 0;
  for (int round = 0; round < 500; ++round) {
    std::string text = kFull;
    for (int i = 0; i < 2; ++i)
      text[random() % text.size()] = kCharacters[random() % kCharacters.size()];
    try {
      (void)load(text);
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::kInvalid);
      ++refusals;
    }
  }
  EXPECT_GT(refusals, 250);
}

}  // namespace
}  // namespace stepwell::config
