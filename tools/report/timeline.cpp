#include "tools/report/timeline.h"

#include <algorithm>
#include <map>

#include "base/words.h"
#include "tools/report/axis.h"
#include "tools/report/figures.h"

namespace stepwell::report {
namespace {

using PastJob = RunHistory::Job;
using PastSave = RunHistory::Save;

constexpr double kTimelineWidth = 1122;
constexpr double kTimelineRight = kTimelineWidth - 12;
constexpr double kRowHeight = 18;
constexpr int kMostWriterRows = 8;

std::string duration_text(double ms) {
  return format_duration(std::chrono::duration_cast<Duration>(
      std::chrono::duration<double, std::milli>(std::clamp(ms, 0.0, 1e12))));
}

// Time from left to right. A long wait between jobs is cut short, or it would leave them no room.
class TimeScale {
 public:
  TimeScale(const std::vector<const RunHistory*>& runs, double left) : left_(left) {
    std::vector<Span> all;
    const auto add = [&](std::int64_t from, std::int64_t to) {
      all.push_back({static_cast<double>(from), static_cast<double>(std::max(from, to))});
    };
    for (const RunHistory* run : runs) {
      for (const PastJob& job : run->jobs) add(job.began_unix_ms, job.last_seen_unix_ms);
      if (run->jobs.empty() && !run->saves.empty()) {
        add(run->saves.front().unix_ms, run->saves.back().unix_ms);
      }
    }
    std::ranges::sort(all, {}, &Span::from);
    for (const Span& span : all) {
      if (spans_.empty() || span.from > spans_.back().to) spans_.push_back(span);
      spans_.back().to = std::max(spans_.back().to, span.to);
    }
    double busy = 1;
    for (const Span& span : spans_) busy += span.to - span.from;
    for (std::size_t i = 0; i < spans_.size(); ++i) {
      const double gap = i == 0 ? 0 : spans_[i].from - spans_[i - 1].to;
      const double longest = busy / std::max(12.0, 2 * static_cast<double>(spans_.size()));
      spans_[i].cut_gap = gap > longest ? gap : 0;
      spans_[i].offset = length_ + std::min(gap, longest);
      length_ = spans_[i].offset + spans_[i].to - spans_[i].from;
    }
  }

  [[nodiscard]] double operator()(std::int64_t unix_ms) const {
    const auto time = static_cast<double>(unix_ms);
    const auto after = std::ranges::upper_bound(spans_, time, {}, &Span::from);
    if (after == spans_.begin()) return left_;
    const Span& span = *(after - 1);
    return pixel(span.offset + std::min(time, span.to) - span.from);
  }

  // The first and last times, and the length of each wait that was cut.
  [[nodiscard]] Html labels(double top, double bottom) const {
    if (spans_.empty()) return {};
    Html all("<text x='{}' y='{}'>{}</text><text class='end' x='{}' y='{}'>{} later</text>", left_,
             bottom + 15, format_time(static_cast<std::int64_t>(spans_.front().from)),
             kTimelineRight, bottom + 15, duration_text(spans_.back().to - spans_.front().from));
    double free_from = left_ + 190;
    for (std::size_t i = 1; i < spans_.size(); ++i) {
      if (spans_[i].cut_gap == 0) continue;
      const Span& before = spans_[i - 1];
      const double from = pixel(before.offset + before.to - before.from);
      const double to = pixel(spans_[i].offset);
      const std::string text = duration_text(spans_[i].cut_gap) + " idle";
      all += Html(
          "<rect class='band idle' x='{}' y='{}' width='{}' height='{}'><title>{}</title></rect>",
          from, top, to - from, bottom - top, text);
      const double middle = (from + to) / 2;
      if (middle < free_from || middle > kTimelineRight - 110) continue;
      all += Html("<text class='middle' x='{}' y='{}'>{}</text>", middle, bottom + 15, text);
      free_from = middle + 80;
    }
    return all;
  }

 private:
  struct Span {
    double from = 0;
    double to = 0;
    double offset = 0;
    double cut_gap = 0;
  };

  [[nodiscard]] double pixel(double offset) const {
    return left_ + ((kTimelineRight - left_) * offset / std::max(length_, 1.0));
  }

  double left_;
  double length_ = 0;
  std::vector<Span> spans_;
};

bool ended_badly(const PastJob& job) { return look_of(job.end).kind == "bad"; }

std::string describe(const PastJob& job) {
  return fmt::format("{}, {}, steps {} to {}: {}{}{}", job.process, count_of(job.ranks, "rank"),
                     job.first_step, job.last_step, look_of(job.end).word,
                     job.error.empty() ? "" : ": ", job.error);
}

std::string describe(const PastSave& save) {
  if (save.fate == PastSave::Fate::kFailed) {
    return fmt::format("the save of step {} failed: {}", save.step, save.reason);
  }
  return fmt::format("step {}, {}, published by rank {} at {}; {}", save.step,
                     format_bytes(save.bytes), save.writer, format_time(save.unix_ms),
                     look_of(save.fate).word);
}

Html cross(double x, double y, const std::string& text) {
  return Html("<path class='cross' d='M{} {}l8 8m0-8l-8 8'><title>{}</title></path>", x - 4, y - 4,
              text);
}

Html save_mark(const RunHistory& run, const PastSave& save, double x, double y, double radius) {
  if (save.fate == PastSave::Fate::kFailed) return cross(x, y, describe(save));
  const bool best = run.status.best && run.status.best->id == save.id;
  return Html("<circle class='{} {}' cx='{}' cy='{}' r='{}'><title>{}</title></circle>",
              save.fate == PastSave::Fate::kKept ? "dot" : "ring",
              best ? "s1" : look_of(save.fate).kind, x, y, best ? radius + 1 : radius,
              describe(save));
}

// Those that are far enough apart to be told from each other, and the best.
std::vector<const PastSave*> saves_to_draw(const RunHistory& run, const TimeScale& x,
                                           double apart) {
  std::vector<const PastSave*> chosen;
  double last = 0;
  for (const PastSave& save : run.saves) {
    const bool stands_out =
        chosen.empty() || &save == &run.saves.back() ||
        (run.status.best && run.status.best->id == save.id) ||
        (save.fate == PastSave::Fate::kFailed && chosen.back()->fate != save.fate);
    if (!stands_out && x(save.unix_ms) - last < apart) continue;
    chosen.push_back(&save);
    last = x(save.unix_ms);
  }
  return chosen;
}

Html job_bar(const PastJob& job, const TimeScale& x, double middle, bool pale) {
  const double from = x(job.began_unix_ms);
  return Html(
      "<rect class='{} {}' x='{}' y='{}' width='{}' height='14' rx='3'><title>{}</title></rect>",
      pale ? "band" : "dot", look_of(job.end).kind, from, middle - 7,
      std::max(x(job.last_seen_unix_ms) - from - 1, 2.0), describe(job));
}

Html row_label(std::string_view text, double left, double middle) {
  return Html("<text class='end' x='{}' y='{}'>{}</text><path class='grid' d='M{} {}H{}'/>",
              left - 8, middle + 4, text, left, middle, kTimelineRight);
}

std::int64_t end_of(const RunStatus::Stall& stall) {
  return stall.since_unix_ms + (stall.length / std::chrono::milliseconds(1));
}

Html stall_bands(const RunHistory& run, const TimeScale& x, double top, double bottom) {
  Html all;
  for (const RunStatus::Stall& stall : run.stalls) {
    const double from = x(stall.since_unix_ms);
    all += Html(
        "<rect class='band bad' x='{}' y='{}' width='{}' height='{}'><title>stalled for {}"
        "</title></rect>",
        from, top, std::max(x(end_of(stall)) - from, 1.0), bottom - top, report::describe(stall));
  }
  return all;
}

// Each job's way from its first step to its last, through its own checkpoints and stalls.
Html progress_lines(const RunHistory& run, const std::vector<const PastSave*>& saves,
                    const TimeScale& x, const Axis& y) {
  std::multimap<std::int64_t, std::int64_t> steps;  // by time
  for (const PastSave* save : saves) steps.emplace(save->unix_ms, save->step);
  for (const RunStatus::Stall& stall : run.stalls) {
    steps.emplace(stall.since_unix_ms, stall.step);
    steps.emplace(end_of(stall), stall.step);
  }
  Html all;
  for (const PastJob& job : run.jobs) {
    Html points("{},{} ", x(job.began_unix_ms), y(static_cast<double>(job.first_step)));
    for (auto at = steps.lower_bound(job.began_unix_ms);
         at != steps.end() && at->first <= job.last_seen_unix_ms; ++at) {
      points += Html("{},{} ", x(at->first), y(static_cast<double>(at->second)));
    }
    const double end_x = x(job.last_seen_unix_ms);
    const double end_y = y(static_cast<double>(job.last_step));
    all += Html("<polyline class='line busy' points='{}{},{}'/>", points, end_x, end_y);
  }
  return all;
}

Html timeline_card(double height, const Html& drawing) {
  return Html(
      "<div class='card wide'><div class='legend'>"
      "<span class='busy'><i>●</i> checkpoint</span><span class='s1'><i>●</i> best</span>"
      "<span class='busy'><i>○</i> retired</span><span class='idle'><i>○</i> passed over</span>"
      "<span class='bad'><i>✕</i> failure</span><span class='bad'><i>▒</i> stall</span></div>"
      "<svg viewBox='0 0 {} {}' role='img' aria-label='timeline'>{}</svg></div>\n",
      kTimelineWidth, height, drawing);
}

// The first characters of a name, for a row's label.
std::string clipped(const std::string& name, std::size_t most) {
  if (name.size() <= most) return name;
  while (most > 0 && (static_cast<unsigned char>(name[most]) & 0xC0U) == 0x80) --most;
  return name.substr(0, most) + "…";
}

}  // namespace

Look look_of(RunHistory::Job::End end) {
  switch (end) {
    case PastJob::End::kRunning:
      return {"busy", "running"};
    case PastJob::End::kCompleted:
      return {"good", "completed"};
    case PastJob::End::kStopped:
      return {"idle", "stopped"};
    case PastJob::End::kFailed:
      return {"bad", "failed"};
    case PastJob::End::kRegrouped:
      return {"idle", "regrouped"};
    case PastJob::End::kVanished:
      break;
  }
  return {"bad", "vanished"};
}

Look look_of(RunHistory::Save::Fate fate) {
  switch (fate) {
    case PastSave::Fate::kKept:
      return {"busy", "kept"};
    case PastSave::Fate::kRetired:
      return {"busy", "retired"};
    case PastSave::Fate::kPassedOver:
      return {"idle", "passed over"};
    case PastSave::Fate::kFailed:
      break;
  }
  return {"bad", "failed"};
}

Html run_timeline(const RunHistory& run) {
  constexpr double kLeft = 84;
  constexpr double kTop = 12;
  constexpr double kBottom = 128;
  const TimeScale x({&run}, kLeft);
  std::int64_t last_step = 0;
  int last_writer = 0;
  for (const PastJob& job : run.jobs) last_step = std::max(last_step, job.last_step);
  for (const PastSave& save : run.saves) {
    last_step = std::max(last_step, save.step);
    last_writer = std::max(last_writer, save.writer);
  }
  const Axis y(Axis::Kind::kWhole, 0, static_cast<double>(last_step), kBottom, kTop);
  const int ranks_in_row = (last_writer / kMostWriterRows) + 1;
  const int last_row = last_writer / ranks_in_row;
  const double jobs_row = kBottom + 22;
  const auto writer_row = [&](int row) { return jobs_row + 4 + (kRowHeight * (row + 1)); };
  const double end = writer_row(last_row) + 10;

  Html drawing = x.labels(kTop, end);
  drawing += stall_bands(run, x, kTop, end);
  for (const Axis::Tick& tick : y.ticks(5))
    drawing += row_label("step " + tick.label, kLeft, tick.pixel);
  drawing += row_label("jobs", kLeft, jobs_row);
  for (int row = 0; row <= last_row; ++row) {
    const std::int64_t first = std::int64_t{row} * ranks_in_row;
    drawing += row_label(
        ranks_in_row == 1 ? fmt::format("writer {}", first) : fmt::format("writer {}+", first),
        kLeft, writer_row(row));
  }
  const std::vector<const PastSave*> saves = saves_to_draw(run, x, 4);
  drawing += progress_lines(run, saves, x, y);
  for (const PastSave* save : saves) {
    const double at = x(save->unix_ms);
    drawing += save_mark(run, *save, at, y(static_cast<double>(save->step)), 3.5);
    if (save->fate == PastSave::Fate::kFailed) continue;
    drawing += save_mark(run, *save, at, writer_row(save->writer / ranks_in_row), 3);
  }
  for (std::size_t i = 0; i < run.jobs.size(); ++i) {
    const PastJob& job = run.jobs[i];
    const double from = x(job.began_unix_ms);
    const double to = x(job.last_seen_unix_ms);
    drawing += job_bar(job, x, jobs_row, false);
    if (to - from > 150) {
      drawing += Html("<text class='bar' x='{}' y='{}'>{}: {}, {}</text>", from + 6, jobs_row + 4,
                      i + 1, count_of(job.ranks, "rank"), look_of(job.end).word);
    }
    if (ended_badly(job))
      drawing += cross(to, y(static_cast<double>(job.last_step)), describe(job));
  }
  return timeline_card(end + 20, drawing);
}

Html root_timeline(const std::vector<NamedRun>& runs) {
  constexpr double kLeft = 270;
  std::vector<const RunHistory*> histories;
  histories.reserve(runs.size());
  for (const NamedRun& run : runs) histories.push_back(&run.history);
  const TimeScale x(histories, kLeft);
  const double end = 8 + (kRowHeight * static_cast<double>(runs.size()));
  Html drawing = x.labels(6, end);
  double middle = 16;
  for (const auto& [name, run] : runs) {
    drawing += row_label(clipped(name, 40), kLeft, middle);
    for (const PastJob& job : run.jobs) drawing += job_bar(job, x, middle, true);
    drawing += stall_bands(run, x, middle - 7, middle + 7);
    for (const PastSave* save : saves_to_draw(run, x, 8)) {
      drawing += save_mark(run, *save, x(save->unix_ms), middle, 2.6);
    }
    for (const PastJob& job : run.jobs) {
      if (ended_badly(job)) drawing += cross(x(job.last_seen_unix_ms), middle, describe(job));
    }
    middle += kRowHeight;
  }
  return timeline_card(end + 20, drawing);
}

}  // namespace stepwell::report
