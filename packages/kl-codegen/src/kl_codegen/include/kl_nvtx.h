// Names launches for a profiler, such as Nsight Systems, through NVTX's injection interface.
// A profiler names its library in the environment. Without a profiler, the cost of a launch is reading two flags.
#pragma once

#include <stdlib.h>

#include "kl_driver.h"

namespace kl::nvtx {

constexpr unsigned kCallbacks = 1, kVersionInfo = 3, kVersion = 3;  // NVTX_ETID_*
constexpr int kCore = 1, kLastModule = 6;                           // NVTX_CB_MODULE_*
constexpr int kRangePushA = 9, kRangePop = 11, kSlots = 64;         // NVTX_CBID_CORE_*

using Function = void (*)();

// One of NVTX's tables of callbacks. The profiler writes its functions through `places`, which a null pointer ends.
struct Module {
  Function functions[kSlots];
  Function* places[kSlots + 1];
};

inline Module modules[kLastModule + 1];
inline bool searched, attached, busy;

inline int function_table(int which, Function*** places, unsigned* size) {
  constexpr unsigned kSizes[] = {0, 16, 9, 15, 7, 16, 7};  // NVTX_CBID_*_SIZE
  if (which < kCore || which > kLastModule) return 0;
  Module& module = modules[which];
  for (unsigned i = 1; i < kSizes[which]; ++i) module.places[i] = &module.functions[i];
  if (places) *places = module.places;
  if (size) *size = kSizes[which];
  return 1;
}

inline const void* export_table(unsigned which) {
  static constexpr struct {
    size_t size;
    int (*function_table)(int, Function***, unsigned*);
  } callbacks{sizeof callbacks, function_table};
  static constexpr struct {
    size_t size;
    unsigned version, reserved;
    void (*set_injection_version)(unsigned);
  } version{sizeof version, kVersion, 0, [](unsigned) {}};
  if (which == kCallbacks) return &callbacks;
  return which == kVersionInfo ? &version : nullptr;
}

// Loads the profiler's library, if the environment names one, and lets it fill in the tables. This happens once.
inline void search() {
  Lock lock(busy);
  if (searched) return;
  const char* path = secure_getenv("NVTX_INJECTION64_PATH");
  void* library = path && *path ? dlopen(path, RTLD_LAZY) : nullptr;
  void* entry = library ? dlsym(library, "InitializeInjectionNvtx2") : nullptr;
  const Function* core = modules[kCore].functions;
  attached = entry && reinterpret_cast<int (*)(const void* (*)(unsigned))>(entry)(export_table) && core[kRangePushA] &&
             core[kRangePop];
  release(searched, true);
}

// A named range in the profiler's timeline of this thread, which lasts as long as this object.
class Range {
 public:
  explicit Range(const char* name) {
    if (!acquire(searched)) search();
    if (attached) reinterpret_cast<int (*)(const char*)>(modules[kCore].functions[kRangePushA])(name);
  }
  ~Range() {
    if (attached) reinterpret_cast<int (*)()>(modules[kCore].functions[kRangePop])();
  }
};

}  // namespace kl::nvtx
