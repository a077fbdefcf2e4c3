#include "storage/run/curves/score_curves.h"

#include <algorithm>
#include <bit>

#include "base/hash.h"
#include "base/text.h"
#include "storage/stores/percent_coding.h"

namespace stepwell {
namespace {

constexpr std::string_view kScorePrefix = "eval-";
constexpr std::size_t kLongestFolderName = 200;

// Another process may write between one look and the next.
constexpr int kScoreRounds = 3;

// As the files hold them, and with NaN equal to itself.
bool same_points(const CurveTable::value_type& a, const CurveTable::value_type& b) {
  const auto as_stored = [](const Metrics::value_type& value) {
    return std::pair(std::string_view(value.first),
                     std::bit_cast<std::uint32_t>(static_cast<float>(value.second)));
  };
  return a.first == b.first &&
         std::ranges::equal(a.second.values, b.second.values, {}, as_stored, as_stored);
}

}  // namespace

std::string score_folder(std::string_view evaluator) {
  std::string name = std::string(kScorePrefix) + replaced(url_encode(evaluator), "~", "%7E");
  if (name.size() > kLongestFolderName) {
    name = name.substr(0, kLongestFolderName) + '~' + hash_text(evaluator).hex();
  }
  return fmt::format("{}/{}", kCurvesFolder, name);
}

std::map<std::string, std::string> list_score_folders(Store& store) {
  std::map<std::string, std::string> folders;
  for (const ListItem& item : store.list(kCurvesFolder, {})) {
    if (!item.is_folder || !item.name.starts_with(kScorePrefix) || !is_valid_key(item.name)) {
      continue;
    }
    folders[fmt::format("{}/{}", kCurvesFolder, item.name)] =
        url_decode(std::string_view(item.name).substr(kScorePrefix.size()));
  }
  return folders;
}

ScoreCurves::ScoreCurves(std::shared_ptr<Store> store, Env env, std::string folder)
    : store_(std::move(store)), env_(std::move(env)), folder_(std::move(folder)) {}

CurveTable ScoreCurves::shown(const std::vector<EventFile>& files) {
  CurveTable table;
  for (const EventFile& file : still_shown(files)) {
    Cached& cached = cache_[file.key];
    if (cached.size != file.size) {
      cached.rows = read_rows(*store_, {.key = file.key});
      cached.size = file.size;
    }
    for (const CurveRow& row : cached.rows) {
      if (row.step < file.below) merge_row(table, row);
    }
  }
  return table;
}

CurveTable ScoreCurves::wanted(CurveTable table, const RunState& state,
                               std::int64_t last_good) const {
  const CheckpointRecord* latest = state.latest();
  last_good = std::min(last_good, latest != nullptr ? latest->published.id.step : -1);
  table.erase(table.upper_bound(last_good), table.end());
  for (const CheckpointRecord& checkpoint : state.checkpoints) {
    if (!checkpoint.passed_over.empty()) continue;
    const std::int64_t step = checkpoint.published.id.step;
    table.erase(step);
    for (const entry::Score& score : checkpoint.scores) {
      if (score.metrics.empty() || score_folder(score.name) != folder_) continue;
      table[step] = {step, checkpoint.unix_ms, score.metrics};
    }
  }
  return table;
}

CurveTable ScoreCurves::read(const RunState& state) {
  return wanted(shown(list_event_files(*store_, folder_)), state,
                std::numeric_limits<std::int64_t>::max());
}

void ScoreCurves::update(RunLog& log, std::int64_t last_good) {
  for (int round = 0; round < kScoreRounds; ++round) {
    // The files first: a log that is older than they are would seem to contradict them.
    const std::vector<EventFile> files = list_event_files(*store_, folder_);
    const CurveTable have = shown(files);
    const CurveTable want = wanted(have, log.refresh(), last_good);
    auto [wrong, next] = std::ranges::mismatch(have, want, same_points);
    if (wrong == have.end() && next == want.end()) return;

    // Taken out, so that a writer whose flush fails is not used again.
    std::optional<EventWriter> writer = std::exchange(writer_, std::nullopt);
    const bool extends = wrong == have.end() && writer && !files.empty() &&
                         files.back().source.token == writer->source().token &&
                         next->first >= writer->source().from;
    if (!extends) {
      // TensorBoard's default loader drops a curve's points only when that curve goes back.
      const bool from_scratch = next == want.begin();
      if (wrong != have.end() && !from_scratch) --next;
      writer.emplace(
          store_, env_, folder_,
          EventSource{files.empty() ? 1 : files.back().source.number + 1,
                      env_.random_hex(kOwnerTokenDigits), from_scratch ? 0 : next->first});
    }
    for (; next != want.end(); ++next) writer->add(next->second);
    writer->flush();
    writer_ = std::move(writer);
  }
}

}  // namespace stepwell
