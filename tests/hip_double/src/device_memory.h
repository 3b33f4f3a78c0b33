// "Device" memory: host memory that is never zeroed, with a record of what is allocated.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "counters.h"
#include "ort.h"

struct Span {
  const char* begin;
  size_t size;

  template <typename Tensor>
  static Span Of(const Tensor& tensor) {
    return {static_cast<const char*>(tensor.GetTensorRawData()), tensor.GetTensorSizeInBytes()};
  }
  const char* end() const { return begin + size; }
  bool Overlaps(Span other) const {
    return size && other.size && begin < other.end() && other.begin < end();
  }
};

class DeviceMemory {
 public:
  void* Allocate(size_t size) {
    void* block = nullptr;
    if (size == 0 || posix_memalign(&block, kAlignment, size) != 0) return nullptr;
    std::memset(block, kNotANumber, size);
    std::lock_guard lock(mutex_);
    blocks_[static_cast<char*>(block)] = size;
    Count([&](Counts& counts) {
      ++counts.allocations;
      counts.allocated_bytes += size;
      counts.live_bytes += size;
      counts.largest_allocation = std::max<int64_t>(counts.largest_allocation, size);
    });
    return block;
  }

  void Free(void* block) {
    if (!block) return;
    std::lock_guard lock(mutex_);
    const auto entry = blocks_.extract(static_cast<char*>(block));
    if (!entry) return Count([](Counts& counts) { ++counts.fatals; });
    Count([&](Counts& counts) {
      ++counts.frees;
      counts.live_bytes -= entry.mapped();
    });
    std::free(block);
  }

  // Tensors bound by pointer can outlive or overrun their buffer.
  void RequireAllocated(Span span, const std::string& what) {
    if (span.size == 0) return;
    std::lock_guard lock(mutex_);
    auto block = blocks_.upper_bound(span.begin);
    if (block == blocks_.begin() || (--block, span.end() > block->first + block->second)) {
      Fatal(what + " lies outside allocated device memory");
    }
  }

 private:
  static constexpr size_t kAlignment = 256;
  static constexpr int kNotANumber = 0xFF;  // In float32, float16 and bfloat16 alike.

  std::mutex mutex_;
  std::map<const char*, size_t> blocks_;
};

inline DeviceMemory device_memory;
