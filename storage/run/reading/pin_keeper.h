#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "storage/stores/store.h"

namespace stepwell {

// A thread that keeps the counters of a reader's pins moving.
class PinKeeper {
 public:
  PinKeeper(std::shared_ptr<Store> store, Logger log, Duration interval);
  ~PinKeeper();
  PinKeeper(const PinKeeper&) = delete;
  PinKeeper& operator=(const PinKeeper&) = delete;

  void hold(const std::string& token);

  // Once this returns, the counter is not written again.
  void drop(const std::string& token);

 private:
  void run();

  std::shared_ptr<Store> store_;
  Logger log_;
  Duration interval_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<std::string> tokens_;
  std::string writing_;  // the token whose counter is being written
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace stepwell
