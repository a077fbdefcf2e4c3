#pragma once

#include <map>
#include <string>
#include <vector>

#include "storage/run/ownership/counter_watch.h"
#include "storage/run/reading/run_view.h"

namespace stepwell {

// Tells which pins of other evaluators with this one's name have lost their holder.
class Peers {
 public:
  // Reads each counter at most once in an eighth of its timeout, and forgets all other pins.
  void look(RunView& view, const std::vector<entry::Pin>& pins);

  [[nodiscard]] bool has_lapsed(const std::string& token) const;

 private:
  struct Watched {
    CounterWatch counter;
    Instant next_look = Instant::min();
    bool lapsed = false;
  };

  std::map<std::string, Watched> watched_;  // by token
};

}  // namespace stepwell
