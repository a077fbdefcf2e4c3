#pragma once

#include "storage/run/reading/run_view.h"
#include "tests/log/fixture.h"

namespace stepwell::test {

using State = RunStatus::State;

class ReaderFixture : public RunFixture {
 protected:
  // A view through `reader_store`. The thread that renews pins goes around it.
  std::shared_ptr<RunView> view(const std::string& name = "") {
    reader_store = std::make_shared<FaultyStore>(store);
    const OpenStore open = [this, counted = reader_store](std::string_view url, const Env& asker) {
      if (url != store->url("")) return open_store(url, asker);
      return asker.clock == clock ? counted : store;
    };
    return std::make_shared<RunView>(store->url(""), ReaderOptions{.name = name, .log = sink}, env,
                                     open);
  }

  void deny_writes() {
    reader_store->before = [](const Call& call) {
      if (call.writes()) throw Error(ErrorCode::kDenied, "read-only file system");
    };
  }

  static float first_weight(const Checkpoint& checkpoint) {
    std::vector<float> values(kSmallTensorSize);
    checkpoint.read({{"weight", {values.data(), DType::kF32, {kSmallTensorSize}}}});
    return values[0];
  }

  std::shared_ptr<FaultyStore> reader_store;
};

}  // namespace stepwell::test
