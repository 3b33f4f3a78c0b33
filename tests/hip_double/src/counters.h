// What the double has done, shared by every registration in the process.
#pragma once

#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>

// counters.py mirrors this layout and says what each field means.
struct Counts {
  int64_t allocations, allocated_bytes, largest_allocation, frees, live_bytes;
  int64_t host_transfers, host_transfer_bytes, largest_host_transfer, uploads, downloads;
  int64_t device_transfers, device_transfer_bytes;
  int64_t compilations, context_loads, unranked_values;
  int64_t runs, silent_failures, fatals;
  int64_t claims, weight_bytes, tunings;
  int64_t gpu_bytes, launches, synchronisations, microseconds;
};

struct Ledger {
  std::mutex mutex;
  Counts counts{};
  int64_t runs_before_failure = -1;  // Negative when no failure is planned.
};

inline Ledger ledger;

template <typename Update>
void Count(Update&& update) {
  std::lock_guard lock(ledger.mutex);
  update(ledger.counts);
}

// Counts a run, and says whether it is the one that a test planned to fail.
inline bool StartRun() {
  std::lock_guard lock(ledger.mutex);
  ++ledger.counts.runs;
  ledger.counts.microseconds += 20'000;
  return ledger.runs_before_failure >= 0 && ledger.runs_before_failure-- == 0;
}

// For a mistake that on AMD's provider kills the process or corrupts memory.
[[noreturn]] inline void Fatal(const std::string& mistake) {
  Count([](Counts& counts) { ++counts.fatals; });
  throw std::runtime_error("fatal on the real provider: " + mistake);
}
