// One registration of the library: a GPU that is not there, its memory and its providers.
#pragma once

#include "allocator.h"
#include "data_transfer.h"
#include "provider.h"
#include "umbrella.h"

class Factory : public OrtEpFactory {
 public:
  explicit Factory(const std::string& name)
      : OrtEpFactory{},
        name_(name),
        umbrella_(name == kUmbrellaName),
        has_backend_(!umbrella_),
        device_local_(Memory("hip_double", OrtDeviceMemoryType_DEFAULT)),
        host_accessible_(Memory("hip_double_pinned", OrtDeviceMemoryType_HOST_ACCESSIBLE)) {
    Ort::ThrowOnError(Ort::GetEpApi().CreateHardwareDevice(OrtHardwareDeviceType_GPU, kAmdVendorId,
                                                           /*device_id*/ 0, "AMD", nullptr, &gpu_));
    ort_version_supported = ORT_API_VERSION;
    GetName = [](const OrtEpFactory* self) noexcept {
      return static_cast<const Factory*>(self)->name_.c_str();
    };
    GetVendor = [](const OrtEpFactory*) noexcept { return "AMD"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return kAmdVendorId; };
    GetVersion = [](const OrtEpFactory*) noexcept { return "0.0.0"; };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const*, size_t,
                             OrtEpDevice** devices, size_t, size_t* count) noexcept {
      return AsStatus([&] {
        devices[0] = static_cast<Factory*>(self)->NewDevice();
        *count = 1;
      });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*,
                  const OrtKeyValuePairs* const*, size_t, const OrtSessionOptions* options,
                  const OrtLogger*, OrtEp** provider) noexcept {
      return AsStatus([&] {
        *provider = static_cast<Factory*>(self)->NewProvider(Ort::ConstSessionOptions(options));
      });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
      delete static_cast<Provider*>(provider);
    };
    CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo* memory, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept {
      return AsStatus(
          [&] { *allocator = new Allocator(memory, static_cast<Factory*>(self)->has_backend_); });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) noexcept {
      delete static_cast<Allocator*>(allocator);
    };
    CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept {
      return AsStatus([&] { *transfer = new DataTransfer(); });
    };
  }

  ~Factory() { Ort::GetEpApi().ReleaseHardwareDevice(gpu_); }

 private:
  Ort::MemoryInfo Memory(const char* name, OrtDeviceMemoryType type) const {
    // The umbrella numbers a GPU by its place among all devices, so it need not be 0.
    const uint32_t device_id = umbrella_ ? 1 : 0;
    return Ort::MemoryInfo(name, OrtMemoryInfoDeviceType_GPU, kAmdVendorId, device_id, type,
                           /*alignment*/ 0, OrtDeviceAllocator);
  }

  OrtEpDevice* NewDevice() {
    const OrtEpApi& api = Ort::GetEpApi();
    OrtEpDevice* device = nullptr;
    Ort::ThrowOnError(api.CreateEpDevice(this, gpu_, nullptr, nullptr, &device));
    Ort::ThrowOnError(api.EpDevice_AddAllocatorInfo(device, device_local_));
    Ort::ThrowOnError(api.EpDevice_AddAllocatorInfo(device, host_accessible_));
    return device;
  }

  Provider* NewProvider(Ort::ConstSessionOptions options) {
    if (umbrella_) CheckUmbrellaOptions(options);
    has_backend_ = true;
    return new Provider(name_, options);
  }

  std::string name_;
  bool umbrella_;
  std::atomic<bool> has_backend_;  // The umbrella has none, and no memory, until its first session.
  Ort::MemoryInfo device_local_, host_accessible_;
  OrtHardwareDevice* gpu_ = nullptr;
};
