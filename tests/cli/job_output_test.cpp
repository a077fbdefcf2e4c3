#include <cmath>

#include "launch/event_filter.h"
#include "launch/job_report.h"
#include "tests/support/helpers.h"
#include "tools/sweep/score.h"

namespace stepwell::launch {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(EventFilter, FindsEventsHoweverTheStreamIsCut) {
  const std::string_view stream =
      "a@b\n@stepwell t0 {1}\n\r50%@stepwell t0 {2}\n\r60%\n@stepwell other {3}\n@step";
  for (std::size_t size = 1; size <= stream.size(); ++size) {
    EventFilter filter("t0");
    std::string text;
    std::vector<std::string> events;
    for (std::size_t at = 0; at < stream.size(); at += size) {
      const EventFilter::Output output = filter.feed(stream.substr(at, size));
      text += output.text;
      events.insert(events.end(), output.events.begin(), output.events.end());
    }
    EXPECT_EQ(text + filter.finish(), "a@b\n\r50%\r60%\n@stepwell other {3}\n@step") << size;
    EXPECT_THAT(events, ElementsAre("{1}", "{2}")) << size;
  }
}

TEST(EventFilter, PassesPartialLinesOnAtOnceAndDropsLabels) {
  EventFilter filter("t");
  EXPECT_EQ(filter.feed("\rstep 5").text, "\rstep 5");
  EXPECT_EQ(filter.feed("\n[1,0]<stderr>:@stepwell t {}\n 3: @stepwell t {}\n3: hi\n").text,
            "\n3: hi\n");
}

TEST(EventFilter, DoesNotHoardAnEndlessEvent) {
  EventFilter filter("t");
  (void)filter.feed("@stepwell t " + std::string(EventFilter::kMaxEventBytes, 'x'));
  EXPECT_EQ(filter.feed("next").text, "next");
}

JobReport three_hosts() { return JobReport({4, {{"a", 2}, {"10.0.0.2", 1}, {"c.cluster", 1}}}); }

TEST(JobReport, TakesTheCulpritFromTheRanksBeforeTheLauncher) {
  JobReport report = three_hosts();
  report.read_event(R"({"event":"rank","rank":2,"host":"b","pid":7})");
  report.read_event(R"({"event":"failed","status":1,"ranks":[],"hosts":[],"message":"vague"})");
  report.read_event(
      R"({"event":"failed","status":1,"ranks":[2],"hosts":["b"],"message":"b froze"})");
  report.read_line("Process name: [[1234,1],0]");
  report.read_line("  Exit code:    1");
  EXPECT_EQ(report.cause(), "b froze");
  EXPECT_THAT(report.ending(1).blamed, ElementsAre("10.0.0.2"));
}

TEST(JobReport, BlamesNoHostForAFailureOfTheWholeJob) {
  JobReport report = three_hosts();
  report.read_event(R"({"event":"failed","status":5,"ranks":[],"hosts":[],"message":"owned"})");
  report.read_line("srun: error: a: task 1: Killed");
  EXPECT_EQ(report.ending(137).status, 5);
  EXPECT_THAT(report.ending(137).blamed, IsEmpty());
}

TEST(JobReport, ReadsTheLaunchersOwnReports) {
  struct Case {
    std::vector<std::string> lines;
    std::string cause;
  };
  const std::vector<Case> cases{
      {{"mpirun noticed that process rank 3 with PID 0 on node c exited on signal 9 (Killed)."},
       "rank 3 (c) was killed by signal 9 (Killed)"},
      {{"prterun noticed that process rank 3 with PID 8 on node c exited on", "signal 9 (Killed)."},
       "rank 3 (c) was killed by a signal"},
      {{"  HNP daemon   : [[1,0],0] on node a", "  Remote daemon: [[1,0],2] on node c"},
       "host c was lost"},
      {{"  Process name: [[1,1],3]", "  Exit code:    9"},
       "rank 3 (c.cluster) exited with status 9"},
      {{"srun: error: c: task 3: Killed", "srun: error: a: tasks 0-1: Terminated"},
       "rank 3 (c) ended (Killed)"},
      {{"srun: error: task 3 launch failed: Unspecified error", "srun: error: a: task 1: Killed"},
       "rank 3 (c.cluster) could not be started"},
      {{"srun: error: Node failure on c"}, "host c was lost"}};
  for (const Case& one : cases) {
    JobReport report = three_hosts();
    for (const std::string& line : one.lines) report.read_line(line);
    EXPECT_EQ(report.cause(), one.cause);
    EXPECT_THAT(report.ending(1).blamed, ElementsAre("c.cluster")) << one.cause;
  }
}

TEST(JobReport, PrefersTheFirstExitStatusToThatOfRanksThatSrunKilled) {
  JobReport report = three_hosts();
  report.read_line("srun: error: a: task 0: Exited with exit code 2");
  report.read_line("srun: error: c: task 3: Killed");
  EXPECT_EQ(report.ending(137).status, 2);
}

TEST(JobReport, DoesNotTakeMpirunsOwnStatusForTheJobs) {
  JobReport report = three_hosts();
  report.read_line("ORTE was unable to reliably start one or more daemons.");
  EXPECT_EQ(report.ending(2).status, 1);
  EXPECT_EQ(report.cause(), "mpirun lost its connection to a host");
}

TEST(JobReport, AFailureThatWasCaughtSaysNothingOfALaterOne) {
  JobReport report = three_hosts();
  report.read_event(R"({"event":"failed","status":5,"message":"owned","may_go_on":true})");
  EXPECT_FALSE(report.failed());
  EXPECT_EQ(report.ending(0).status, 0);
  EXPECT_EQ(report.ending(1).status, 5);
  report.read_event(R"({"event":"started","step":0})");
  report.read_line("srun: error: c: task 3: Killed");
  EXPECT_EQ(report.ending(137).status, 137);
  EXPECT_EQ(report.cause(), "rank 3 (c) ended (Killed)");
}

TEST(JobReport, DoesNotTakeQuotedWordsForTheLaunchers) {
  JobReport report = three_hosts();
  report.read_line("  | ORTE was unable to reliably start one or more daemons.");
  report.read_line("warning: An ORTE daemon has unexpectedly failed after launch and before");
  report.read_line("  | a non-zero exit code. Per user-direction, the job has been aborted.");
  EXPECT_FALSE(report.failed() || report.aborting());
  report.read_line("An ORTE daemon has unexpectedly failed after launch and before");
  EXPECT_TRUE(report.failed());
}

TEST(JobReport, IgnoresEventsThatItCannotRead) {
  JobReport report = three_hosts();
  for (const char* json : {"", "{", "[]", R"({"event":7})", R"({"event":"new"})",
                           R"({"event":"started","step":"x"})", R"({"event":"rank","rank":4})"}) {
    report.read_event(json);
  }
  EXPECT_FALSE(report.any_rank_ready());
  EXPECT_FALSE(report.failed());
}

sweep::Score score_of(std::string_view output) {
  sweep::ScoreReader reader;
  for (std::size_t at = 0; at < output.size(); at += 3) reader.feed(output.substr(at, 3));
  return reader.score();
}

TEST(Score, IsTheLastLineThatIsNotBlank) {
  for (const char* output : {R"({"a": 0.5})", "{\"a\": 1}\n{\"a\": 0.5}\r\n \r\n\n",
                             "\xEF\xBB\xBF{\"a\":5e-1} \n", "\r90%\r  {\"a\": 0.5}\n"}) {
    EXPECT_EQ(score_of(output).metrics, (Metrics{{"a", 0.5}})) << output;
    EXPECT_EQ(score_of(output).warning, "");
  }
  for (const char* output : {"", "{\"a\": 1}\ndone\n", "[1]\n", "0.5\n"}) {
    EXPECT_THAT(score_of(output).metrics, IsEmpty()) << output;
  }
}

TEST(Score, AcceptsPythonsWordsForNumbersThatAreNotFinite) {
  const Metrics metrics = score_of(R"({"\"NaN": NaN, "up": Infinity, "down": -Infinity})").metrics;
  EXPECT_TRUE(std::isnan(metrics.at("\"NaN")));
  EXPECT_EQ(metrics.at("up"), INFINITY);
  EXPECT_EQ(metrics.at("down"), -INFINITY);
}

TEST(Score, SaysWhatItLeavesOut) {
  const sweep::Score mixed = score_of(R"({"a": 1, "b": "0.5", "c": true, "d": {"e": 1}})");
  EXPECT_EQ(mixed.metrics, (Metrics{{"a", 1}}));
  EXPECT_THAT(mixed.warning, HasSubstr("'b' is left out"));
  EXPECT_THAT(score_of("{'a': 1}").warning, HasSubstr("json.dumps"));
  EXPECT_THAT(score_of("{" + std::string(sweep::ScoreReader::kMaxLineBytes, ' ') + "}").warning,
              HasSubstr("1 MiB"));
  const std::string deep = std::string(200'000, '[') + std::string(200'000, ']');
  EXPECT_EQ(score_of("{\"a\": 1, \"b\": " + deep + "}").metrics, (Metrics{{"a", 1}}));
}

}  // namespace
}  // namespace stepwell::launch
