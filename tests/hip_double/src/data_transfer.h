// Copies tensors to, from and within device memory.
#pragma once

#include "device_memory.h"

inline bool IsHost(const OrtMemoryDevice* memory) {
  return Ort::GetEpApi().MemoryDevice_GetDeviceType(memory) == OrtMemoryInfoDeviceType_CPU;
}

inline bool IsAmdGpu(const OrtMemoryDevice* memory) {
  const OrtEpApi& api = Ort::GetEpApi();
  return api.MemoryDevice_GetDeviceType(memory) == OrtMemoryInfoDeviceType_GPU &&
         api.MemoryDevice_GetVendorId(memory) == kAmdVendorId;
}

template <typename Tensor>
bool OnDevice(const Tensor& tensor) {
  return tensor.GetTensorMemoryInfo().GetDeviceType() == OrtMemoryInfoDeviceType_GPU;
}

inline void CopyTensor(Ort::ConstValue source, Ort::UnownedValue target) {
  const Span from = Span::Of(source), to = Span::Of(target);
  // AMD's provider copies the source's size unchecked, with hipMemcpy, which forbids overlap.
  if (from.size > to.size) Fatal("a copy's source is larger than its target");
  if (from.begin != to.begin && from.Overlaps({to.begin, from.size})) {
    Fatal("a copy's source and target overlap");
  }
  if (OnDevice(source)) device_memory.RequireAllocated(from, "a copy's source");
  if (OnDevice(target)) device_memory.RequireAllocated(to, "a copy's target");
  if (from.size) std::memmove(target.GetTensorMutableRawData(), from.begin, from.size);

  const bool within_device = OnDevice(source) && OnDevice(target);
  Count([&](Counts& counts) {
    if (within_device) {
      ++counts.device_transfers;
      counts.device_transfer_bytes += from.size;
    } else {
      ++counts.host_transfers;
      ++(OnDevice(target) ? counts.uploads : counts.downloads);
      counts.host_transfer_bytes += from.size;
      counts.largest_host_transfer = std::max<int64_t>(counts.largest_host_transfer, from.size);
    }
  });
}

struct DataTransfer : OrtDataTransferImpl {
  DataTransfer() : OrtDataTransferImpl{} {
    ort_version_supported = ORT_API_VERSION;
    Release = [](OrtDataTransferImpl* self) noexcept { delete static_cast<DataTransfer*>(self); };
    CanCopy = [](const OrtDataTransferImpl*, const OrtMemoryDevice* source,
                 const OrtMemoryDevice* target) noexcept {
      if (IsAmdGpu(source)) return IsAmdGpu(target) || IsHost(target);
      return IsHost(source) && IsAmdGpu(target);
    };
    CopyTensors = [](OrtDataTransferImpl*, const OrtValue** sources, OrtValue** targets,
                     OrtSyncStream**, size_t count) noexcept {
      return AsStatus([&] {
        for (size_t i = 0; i < count; ++i) {
          CopyTensor(Ort::ConstValue(sources[i]), Ort::UnownedValue(targets[i]));
        }
      });
    };
  }
};
