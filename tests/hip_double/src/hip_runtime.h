// The part of HIP's runtime and of hipRTC that genloop calls, for a gfx1151 with one multiprocessor.
// A "code object" is the path of the kernels' host build, which HIP_DOUBLE_COMPILER makes.
//
// HIP_DOUBLE_KERNELS gives the kernels a fault: "crash", "hang", "slow", "refused", or "uneven",
// with which only steps of eight tokens go wrong. The compiler knows another, "wrong".
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <vector>

#include "device_memory.h"
#include "stream.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

enum { kSuccess, kInvalidValue, kOutOfMemory, kNotCompiled = 6, kInvalidDevice = 101 };
constexpr size_t kGpuBytes = size_t{16} << 30, kSharedBytes = 64 << 10;

inline std::string Setting(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

inline int Synchronise(int64_t end) {
  Count([](Counts& counts) { ++counts.synchronisations; });
  stream.RunUntil(end);
  return kSuccess;
}

EXPORT const char* hipGetErrorName(int) { return "hipErrorOfTheDouble"; }
EXPORT int hipGetLastError() { return kSuccess; }
EXPORT int hipGetDeviceCount(int* count) { return *count = 1, kSuccess; }
EXPORT int hipGetDevice(int* device) { return *device = 0, kSuccess; }
EXPORT int hipSetDevice(int device) { return device ? kInvalidDevice : kSuccess; }
EXPORT int hipRuntimeGetVersion(int* version) { return *version = 70200000, kSuccess; }
EXPORT int hipDriverGetVersion(int* version) {
  return *version = std::stoi(Setting("HIP_DOUBLE_DRIVER", "1")), kSuccess;
}

// The offsets are those of hipDeviceProp_t.
EXPORT int hipGetDevicePropertiesR0600(char* properties, int device) {
  std::memset(properties, 0, 1472);
  std::strcpy(properties, "A double of a Radeon");
  *reinterpret_cast<size_t*>(properties + 288) = kGpuBytes;
  *reinterpret_cast<size_t*>(properties + 296) = kSharedBytes;
  *reinterpret_cast<int*>(properties + 388) = 1;
  std::strcpy(properties + 1160, Setting("HIP_DOUBLE_ARCHITECTURE", "gfx1151:xnack-").c_str());
  return hipSetDevice(device);
}

// Memory.

inline std::map<void*, size_t> gpu_blocks;  // Guarded by the ledger's lock.

EXPORT int hipMemGetInfo(size_t* free, size_t* total) {
  Count([&](Counts& counts) { *total = kGpuBytes, *free = kGpuBytes - counts.gpu_bytes; });
  return kSuccess;
}
EXPORT int hipMalloc(void** block, size_t size) {
  if (size > kGpuBytes || !(*block = device_memory.Allocate(size))) return kOutOfMemory;
  Count([&](Counts& counts) { counts.gpu_bytes += gpu_blocks[*block] = size; });
  return kSuccess;
}
EXPORT int hipFree(void* block) {
  Synchronise(stream.End());
  Count([&](Counts& counts) { counts.gpu_bytes -= gpu_blocks.extract(block).mapped(); });
  return device_memory.Free(block), kSuccess;
}
EXPORT int hipHostMalloc(void** block, size_t size, unsigned) {
  return posix_memalign(block, 256, size) ? kOutOfMemory : kSuccess;
}
EXPORT int hipHostFree(void* block) { return Synchronise(stream.End()), std::free(block), kSuccess; }
EXPORT int hipHostGetDevicePointer(void** seen, void* block, unsigned) {
  return *seen = block, kSuccess;
}
EXPORT int hipMemset(void* to, int value, size_t size) {
  return std::memset(to, value, size), kSuccess;
}
EXPORT int hipMemcpy(void* to, const void* from, size_t size, int) {
  return std::memcpy(to, from, size), kSuccess;
}
EXPORT int hipMemcpy2D(char* to, size_t to_pitch, const char* from, size_t from_pitch, size_t width,
                       size_t height, int) {
  if (width > std::min(to_pitch, from_pitch) || !stream.IsIdle()) return kInvalidValue;
  for (size_t i = 0; i < height; ++i) std::memcpy(to + i * to_pitch, from + i * from_pitch, width);
  return kSuccess;
}

// The stream, and events, each of which is a place in it.

EXPORT int hipStreamCreateWithFlags(Stream** made, unsigned) { return *made = &stream, kSuccess; }
EXPORT int hipStreamDestroy(Stream*) { return kSuccess; }
EXPORT int hipDeviceSynchronize() { return Synchronise(stream.End()); }
EXPORT int hipEventCreate(int64_t** event) { return *event = new int64_t(), kSuccess; }
EXPORT int hipEventDestroy(int64_t* event) { return delete event, kSuccess; }
EXPORT int hipEventRecord(int64_t* event, Stream* own) { return *event = own->End(), kSuccess; }
EXPORT int hipEventSynchronize(int64_t* event) { return Synchronise(*event); }
EXPORT int hipEventElapsedTime(float* time, int64_t*, int64_t*) { return *time = 0, kSuccess; }

// Kernels.

struct Kernel {
  std::string name;
  size_t (*launch)(int blocks, int threads, const void* words);  // Returns the size of the words.
};

EXPORT int hipModuleLoadData(void** module, const char* path) {
  return (*module = dlopen(path, RTLD_NOW)) ? kSuccess : kInvalidValue;
}
EXPORT int hipModuleUnload(void*) { return kSuccess; }
EXPORT int hipModuleGetFunction(Kernel** kernel, void* module, const char* name) {
  void* found = dlsym(module, ("launch_" + std::string(name)).c_str());
  *kernel = new Kernel{name, reinterpret_cast<decltype(Kernel::launch)>(found)};
  return found ? kSuccess : kInvalidValue;
}

EXPORT int hipModuleLaunchKernel(Kernel* kernel, unsigned blocks, unsigned, unsigned,
                                 unsigned threads, unsigned, unsigned, unsigned shared_bytes,
                                 Stream* own, char** parameters, void**) {
  if (shared_bytes > kSharedBytes || Setting("HIP_DOUBLE_KERNELS") == "refused") return kInvalidValue;
  // `begin` has a block for each token.
  const bool misreads = Setting("HIP_DOUBLE_KERNELS") == "uneven" && kernel->name == "begin" && blocks == 8;
  const std::string fault = kernel->name.rfind("merge", 0) ? "" : Setting("HIP_DOUBLE_KERNELS");
  const std::vector<char> words(*parameters, *parameters + kernel->launch(0, 0, nullptr));
  Count([&](Counts& counts) {
    ++counts.launches;
    counts.microseconds += fault == "slow" ? 50'000 : 10 + 40 / blocks;
  });
  own->Add([=] {
    if (fault == "crash") std::raise(SIGSEGV);
    while (fault == "hang") pause();
    kernel->launch(blocks, threads, words.data());
    // Its second argument is the Step, whose first token's id follows 32 bytes of other things.
    if (misreads) reinterpret_cast<int* const*>(words.data())[1][8] ^= 1;
  });
  return kSuccess;
}

// hipRTC. A program holds its source, and then what the compiler printed.

EXPORT int hiprtcVersion(int* major, int* minor) {
  return *major = 9, *minor = Setting("HIP_DOUBLE_KERNELS") == "wrong", kSuccess;
}
EXPORT int hiprtcCreateProgram(std::string** program, const char* source, const char*, int, void*,
                               void*) {
  return *program = new std::string(source), kSuccess;
}
EXPORT int hiprtcDestroyProgram(std::string** program) { return delete *program, kSuccess; }

EXPORT int hiprtcCompileProgram(std::string* program, int, const char**) {
  std::string path = Setting("TMPDIR", "/tmp") + "/hip_double_XXXXXX";
  close(mkstemp(path.data()));
  FILE* compiler = popen((Setting("HIP_DOUBLE_COMPILER") + " >'" + path + "' 2>&1").c_str(), "w");
  std::fputs(program->c_str(), compiler);
  const int status = pclose(compiler);
  std::ifstream printed(path);
  program->assign(std::istreambuf_iterator<char>(printed), {});
  std::remove(path.c_str());
  return status ? kNotCompiled : kSuccess;
}

EXPORT int hiprtcGetCodeSize(std::string* program, size_t* size) {
  return *size = program->size(), kSuccess;
}
EXPORT int hiprtcGetCode(std::string* program, char* to) {
  return program->copy(to, program->size()), kSuccess;
}
EXPORT int hiprtcGetProgramLogSize(std::string* program, size_t* size) {
  return hiprtcGetCodeSize(program, size);
}
EXPORT int hiprtcGetProgramLog(std::string* program, char* to) { return hiprtcGetCode(program, to); }
