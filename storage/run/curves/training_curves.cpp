#include "storage/run/curves/training_curves.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace stepwell {
namespace {

// How far back to look for the last good point of a curve that is seldom logged.
constexpr std::uint64_t kLookBackBytes = 8 * kMiB;

std::set<std::string> curves_reaching(Store& store, const std::vector<EventFile>& files,
                                      std::int64_t step) {
  std::set<std::string> names;
  for (const EventFile& file : std::views::reverse(files)) {
    const std::vector<CurveRow> rows = read_rows(store, file);
    for (const CurveRow& row : rows) {
      if (row.step < step) continue;
      for (const auto& [name, value] : row.values) names.insert(name);
    }
    if (!rows.empty() && rows.front().step < step) break;
  }
  return names;
}

// TensorBoard's default loader ignores a restart record, and drops a curve's points only when that
// curve goes back. So `from` is lowered until each curve in `stale` has a point to repeat.
CurveTable points_to_repeat(Store& store, const std::vector<EventFile>& files, std::int64_t last,
                            std::set<std::string> stale, std::int64_t& from) {
  const std::int64_t first_stale = from;
  CurveTable table;
  std::uint64_t looked_back = 0;
  for (const EventFile& file : std::views::reverse(files)) {
    std::vector<CurveRow> rows = read_rows(store, file);
    if (!rows.empty() && rows.front().step < from) looked_back += file.size;
    for (CurveRow& row : std::views::reverse(rows)) {
      if (row.step > last) continue;
      for (const auto& [name, value] : row.values) {
        if (row.step <= first_stale && stale.erase(name) > 0) from = std::min(from, row.step);
      }
      merge_row(table, std::move(row));
    }
    const bool reached = !table.empty() && table.begin()->first < from;
    if (reached && (stale.empty() || looked_back > kLookBackBytes)) break;
  }
  table.erase(table.begin(), table.lower_bound(from));
  return table;
}

}  // namespace

TrainingCurves::TrainingCurves(std::shared_ptr<Store> store, Env env, std::int64_t job,
                               std::string owner, std::optional<CheckpointId> resumed,
                               std::vector<CurveRow> carried)
    : store_(std::move(store)),
      env_(std::move(env)),
      source_{job, std::move(owner)},
      resumed_(std::move(resumed)),
      carried_(std::move(carried)) {}

CurveTable TrainingCurves::take_over(bool has_rows) {
  std::vector<EventFile> files;
  if (!nothing_before_) files = list_event_files(*store_, kTrainingFolder);
  std::erase_if(files, [&](const EventFile& file) { return file.source.number > source_.number; });
  nothing_before_ = files.empty();
  if (nothing_before_ && !has_rows) return {};

  CurveTable repeated;
  source_.from = resumed_ ? resumed_->step : 0;
  for (const CurveRow& row : carried_) source_.from = std::min(source_.from, row.step);
  if (resumed_) {
    // The files up to those of the checkpoint's own job show the way that led to it.
    auto later =
        std::ranges::find(files.rbegin(), files.rend(), resumed_->owner, [](const EventFile& file) {
          return file.source.token;
        }).base();
    if (later == files.begin()) later = files.end();
    for (const EventFile& file : std::ranges::subrange(later, files.end())) {
      source_.from = std::min(source_.from, file.source.from);
    }
    std::set<std::string> stale = curves_reaching(*store_, still_shown(files), source_.from);
    repeated = points_to_repeat(*store_, still_shown({files.begin(), later}), resumed_->step,
                                std::move(stale), source_.from);
  }
  writer_.emplace(store_, env_, std::string(kTrainingFolder), source_);
  for (CurveRow& row : std::exchange(carried_, {})) merge_row(repeated, std::move(row));
  return repeated;
}

void TrainingCurves::drop_late_points(CurveRow& row, std::int64_t earliest) {
  std::erase_if(row.values, [&](const auto& value) {
    const auto known = last_steps_.find(value.first);
    const std::int64_t last = known != last_steps_.end() ? known->second : -1;
    const std::int64_t reached = std::max(last, earliest);
    if (row.step < reached && !std::exchange(warned_of_order_, true)) {
      env_.log.warn(
          "'{}' was logged for step {}, but its curve has reached step {}; such points are left "
          "out, so log by the run's own steps",
          value.first, row.step, reached);
    }
    return row.step < reached || row.step == last;
  });
}

void TrainingCurves::write(std::vector<CurveRow>& rows) {
  CurveTable table;
  if (writer_) {
    writer_->flush();
  } else {
    table = take_over(!rows.empty() || !carried_.empty());
    if (!writer_) return;
  }
  for (CurveRow& row : rows) {
    drop_late_points(row, resumed_ ? resumed_->step : 0);
    if (!row.values.empty()) merge_row(table, std::move(row));
  }
  rows.clear();
  for (const auto& [step, row] : table) {
    for (const auto& [name, value] : row.values) last_steps_[name] = step;
    writer_->add(row);
  }
  writer_->flush();
}

}  // namespace stepwell
