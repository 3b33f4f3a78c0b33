// The library's C interface. It is the only translation unit, because onnxruntime's headers take
// seconds to compile.
#include "factory.h"
#include "hip_runtime.h"

EXPORT OrtStatus* CreateEpFactories(const char* registration_name, const OrtApiBase* api_base,
                                    const OrtLogger*, OrtEpFactory** factories, size_t,
                                    size_t* count) {
  const OrtApi* api = api_base->GetApi(ORT_API_VERSION);
  if (!api) {
    return api_base->GetApi(1)->CreateStatus(
        ORT_FAIL, "HIP double: built against headers newer than this onnxruntime");
  }
  Ort::InitApi(api);
  return AsStatus([&] {
    factories[0] = new Factory(registration_name);
    *count = 1;
  });
}

EXPORT OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<Factory*>(factory);
  return nullptr;
}

EXPORT bool hip_double_read(Counts* copy, size_t size) {
  if (size != sizeof(Counts)) return false;
  Count([&](Counts& counts) { *copy = counts; });
  return true;
}

EXPORT void hip_double_reset() {
  std::lock_guard lock(ledger.mutex);
  const Counts before = std::exchange(ledger.counts, {});
  ledger.counts.live_bytes = before.live_bytes;
  ledger.counts.gpu_bytes = before.gpu_bytes;
  ledger.runs_before_failure = -1;
}

EXPORT void hip_double_fail_silently(int64_t after_runs) {
  std::lock_guard lock(ledger.mutex);
  ledger.runs_before_failure = after_runs;
}
