// Hands device memory to onnxruntime.
#pragma once

#include <atomic>

#include "device_memory.h"

struct Allocator : OrtAllocator {
  Allocator(const OrtMemoryInfo* memory_info, const std::atomic<bool>& has_backend)
      : OrtAllocator{}, memory_info(memory_info), has_backend(has_backend) {
    version = ORT_API_VERSION;
    Alloc = Reserve = [](OrtAllocator* self, size_t size) {
      return static_cast<Allocator*>(self)->has_backend ? device_memory.Allocate(size) : nullptr;
    };
    Free = [](OrtAllocator*, void* block) { device_memory.Free(block); };
    Info = [](const OrtAllocator* self) {
      return static_cast<const Allocator*>(self)->memory_info;
    };
  }

  const OrtMemoryInfo* memory_info;
  const std::atomic<bool>& has_backend;
};
