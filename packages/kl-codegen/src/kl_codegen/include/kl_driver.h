// The few calls that the plugins make into the CUDA driver, which is opened at run time.
#pragma once

#include <dlfcn.h>
#include <sched.h>

#include "kl_tables.h"

namespace kl {

// Values from cuda.h, which the plugins are built without.
constexpr int kAttributeCooperative = 2, kAttributeCluster = 4, kAttributeClusterPolicy = 5;
constexpr int kAttributeProgrammatic = 6, kClusterSpread = 1;
constexpr int kFunctionDynamicShared = 8, kFunctionNonPortableCluster = 14;
constexpr int kDeviceMajor = 75, kDeviceMinor = 76, kDeviceMostShared = 97, kPointerDevice = 9, kPromoteL2By128 = 2;
constexpr int kHostPortable = 1, kHostMapped = 2, kCaptureRelaxed = 2;

struct LaunchAttribute {  // CUlaunchAttribute
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {  // CUlaunchConfig
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct alignas(128) EncodedMap {  // CUtensorMap
  uint64_t words[16];
};

#define KL_DRIVER_CALLS(X)                                                                                           \
  X(cuGetErrorString, int, const char**)                                                                             \
  X(cuDriverGetVersion, int*)                                                                                        \
  X(cuStreamGetCtx, void*, void**)                                                                                   \
  X(cuCtxGetCurrent, void**)                                                                                         \
  X(cuCtxPushCurrent_v2, void*)                                                                                      \
  X(cuCtxPopCurrent_v2, void**)                                                                                      \
  X(cuCtxGetDevice, int*)                                                                                            \
  X(cuDeviceGetAttribute, int*, int, int)                                                                            \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                                           \
  X(cuPointerGetAttribute, void*, int, uint64_t)                                                                     \
  X(cuLibraryLoadData, void**, const void*, void*, void*, unsigned, void*, void*, unsigned)                          \
  X(cuLibraryGetKernel, void**, void*, const char*)                                                                  \
  X(cuKernelSetAttribute, int, int, void*, int)                                                                      \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                                         \
  X(cuMemHostAlloc, void**, size_t, unsigned)                                                                        \
  X(cuMemcpyDtoDAsync_v2, uint64_t, uint64_t, size_t, void*)                                                         \
  X(cuTensorMapEncodeTiled, EncodedMap*, int, uint32_t, uint64_t, const uint64_t*, const uint64_t*, const uint32_t*, \
    const uint32_t*, int, int, int, int)                                                                             \
  X(cuLaunchKernelEx, const LaunchConfig*, void*, void**, void**)

// The calls on streams. A substitute driver (see kl_use_driver) runs each launch at once, so it needs none of them.
#define KL_STREAM_CALLS(X)            \
  X(cuStreamIsCapturing, void*, int*) \
  X(cuStreamSynchronize, void*)       \
  X(cuEventRecord, void*, void*)

// A spin lock on `flag`, held while this object lives. It guards work that is done once.
// Unlike std::mutex, it needs neither libstdc++ nor libpthread.
class Lock {
 public:
  explicit Lock(bool& flag) : flag_(flag) {
    while (__atomic_test_and_set(&flag_, __ATOMIC_ACQUIRE)) sched_yield();
  }
  ~Lock() { __atomic_clear(&flag_, __ATOMIC_RELEASE); }

 private:
  bool& flag_;
};

template <class T>
T acquire(const T& shared) {
  return __atomic_load_n(&shared, __ATOMIC_ACQUIRE);
}
template <class T>
void release(T& shared, T value) {
  __atomic_store_n(&shared, value, __ATOMIC_RELEASE);
}

// The driver's functions, and what is known of each device. Nothing may be called before `open` has succeeded.
struct Driver {
#define KL_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  KL_DRIVER_CALLS(KL_DECLARE)
  KL_STREAM_CALLS(KL_DECLARE)
#undef KL_DECLARE
  void* (*substitute)(const char* name);  // Set by kl_use_driver: tensors are then in host memory.
  bool opened, busy;
  int version, archs[kMaxDevices], shared_limits[kMaxDevices];
  void* primary_contexts[kMaxDevices];

  bool check(int status, const char* call, Error& error) const {
    if (status == 0) return true;
    const char* text = nullptr;
    cuGetErrorString(status, &text);
    return error.fail("%s failed with CUDA error %d (%s)", call, status, text ? text : "unknown");
  }

  bool open(Error& error) {
    if (acquire(opened)) return true;
    Lock lock(busy);
    if (opened) return true;
    void* library = substitute ? nullptr : dlopen("libcuda.so.1", RTLD_NOW);
    if (!substitute && !library) return error.fail("%s. Install the NVIDIA driver", dlerror());
#define KL_FIND(name, ...)                                                                         \
  name = reinterpret_cast<decltype(name)>(substitute ? substitute(#name) : dlsym(library, #name)); \
  if (!name) return error.fail("the NVIDIA driver has no " #name ". Upgrade it to 525 or newer");
    KL_DRIVER_CALLS(KL_FIND)
    if (!substitute) {
      KL_STREAM_CALLS(KL_FIND)
    }
#undef KL_FIND
    if (!check(cuDriverGetVersion(&version), "cuDriverGetVersion", error)) return false;
    release(opened, true);
    return true;
  }
};

inline Driver driver;

// Calls the driver, and gives whether that succeeded. A failure is described in the caller's variable `error`.
#define KL_CUDA(name, ...) ::kl::driver.check(::kl::driver.name(__VA_ARGS__), #name, error)

// Lets this thread allocate and wait while this object lives. In CUDA's default mode, such a call would end any stream
// capture that is under way, even another thread's.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kCaptureRelaxed;
};

// Makes the context that a launch belongs to current, for as long as it lives.
class DeviceScope {
 public:
  int device = 0, arch = 0;

  // The bytes of shared memory that a block can get.
  int shared_limit() const { return acquire(driver.shared_limits[device]); }

  // Makes the context of `stream` current, and sets `device` and `arch`.
  // The default streams (the handles 0 to 2) have no context of their own. For them, the device that holds `address`
  // decides.
  bool enter(void* stream, uint64_t address, Error& error) {
    void *current = nullptr, *wanted = nullptr;
    if (!driver.open(error) || !KL_CUDA(cuCtxGetCurrent, &current)) return false;
    if (reinterpret_cast<uintptr_t>(stream) > 2) {
      if (!KL_CUDA(cuStreamGetCtx, stream, &wanted)) return false;
    } else if (!context_of(address, current, wanted, error)) {
      return false;
    }
    if (wanted != current && !(pushed_ = KL_CUDA(cuCtxPushCurrent_v2, wanted))) return false;
    if (!KL_CUDA(cuCtxGetDevice, &device) || !known(device, error)) return false;
    if ((arch = acquire(driver.archs[device]))) return true;
    int major, minor, most_shared;
    if (!KL_CUDA(cuDeviceGetAttribute, &major, kDeviceMajor, device)) return false;
    if (!KL_CUDA(cuDeviceGetAttribute, &minor, kDeviceMinor, device)) return false;
    if (!KL_CUDA(cuDeviceGetAttribute, &most_shared, kDeviceMostShared, device)) return false;
    release(driver.shared_limits[device], most_shared);
    release(driver.archs[device], arch = 10 * major + minor);
    return true;
  }

  ~DeviceScope() {
    void* popped;
    if (pushed_) driver.cuCtxPopCurrent_v2(&popped);
  }

 private:
  bool pushed_ = false;

  static bool known(int device, Error& error) {
    if (device >= 0 && device < kMaxDevices) return true;
    return error.fail("device %d is past the limit of %d. Use CUDA_VISIBLE_DEVICES", device, kMaxDevices);
  }

  // The context for a launch on a default stream: the current one if `address` is null or on its device, and otherwise
  // the primary context of the device that holds `address`.
  static bool context_of(uint64_t address, void* current, void*& context, Error& error) {
    int owner = 0, active = -1;
    if (current && !KL_CUDA(cuCtxGetDevice, &active)) return false;
    if (address && !KL_CUDA(cuPointerGetAttribute, &owner, kPointerDevice, address)) return false;
    context = current;
    if (current && (!address || owner == active)) return true;
    if (!known(owner, error)) return false;
    Lock lock(driver.busy);
    void*& primary = driver.primary_contexts[owner];
    if (!primary && !KL_CUDA(cuDevicePrimaryCtxRetain, &primary, owner)) return false;
    context = primary;
    return true;
  }
};

}  // namespace kl

// Replaces libcuda with a substitute driver for this copy of the library. `find` gives each function by its name.
// Call it before any other use of the library.
KL_EXPORT void kl_use_driver(void* (*find)(const char* name)) { kl::driver.substitute = find; }
