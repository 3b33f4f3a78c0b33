// The kernels that genloop has launched. They run only when they are waited for, which is as late
// as a device may run them.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

class Stream {
 public:
  void Add(std::function<void()> kernel) {
    std::lock_guard lock(mutex_);
    pending_.push_back(std::move(kernel));
  }

  // The number of kernels that have been launched so far.
  int64_t End() {
    std::lock_guard lock(mutex_);
    return done_ + pending_.size();
  }

  bool IsIdle() {
    std::lock_guard lock(mutex_);
    return pending_.empty();
  }

  void RunUntil(int64_t end) {
    std::lock_guard lock(mutex_);
    for (; done_ < end; ++done_, pending_.pop_front()) pending_.front()();
  }

 private:
  std::mutex mutex_;
  std::deque<std::function<void()>> pending_;
  int64_t done_ = 0;
};

inline Stream stream;
