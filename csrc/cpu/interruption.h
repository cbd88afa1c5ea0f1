// Ctrl-C. The caller's thread asks Python now and then, and tells the others at which barrier all of them leave.
// A plain flag would not do: a thread still leaving the barrier before would see it, and never reach the next.
#pragma once

#include <chrono>

#include "common/problem.h"

namespace fk::FK_PATH {

struct Interrupted {};

class Interruption {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPeriod{100};
  static constexpr double kWhole = 0x1p50;

 public:
  explicit Interruption(const std::function<bool(double)>& interrupted) : interrupted_(interrupted) {}

  // For the caller's thread alone. Returns whether it was time to ask.
  bool poll(Index next_barrier) {
    if (barrier() || Clock::now() < due_) return false;
    if (interrupted_(static_cast<double>(__atomic_load_n(&done_, __ATOMIC_RELAXED)) / kWhole))
      __atomic_store_n(&barrier_, next_barrier, __ATOMIC_RELAXED);
    due_ = Clock::now() + kPeriod;
    return true;
  }

  // For any thread, as it finishes a share of a long reduction.
  void advance(double share) { __atomic_fetch_add(&done_, static_cast<Index>(share * kWhole), __ATOMIC_RELAXED); }

  // The barrier's number, or 0 while the call goes on.
  Index barrier() const { return __atomic_load_n(&barrier_, __ATOMIC_RELAXED); }

 private:
  const std::function<bool(double)>& interrupted_;
  Clock::time_point due_ = Clock::now() + kPeriod;
  Index barrier_ = 0, done_ = 0;
};

}  // namespace fk::FK_PATH
