// An allocator for ONNX Runtime that places a run's tensors in one range of addresses, each as low as it fits.
// ONNX Runtime's own arena cannot join its regions, so it adds new ones for each larger shape.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "kl_ort_abi.h"
#include "kl_tables.h"

namespace kl::ort {

// The memory behind a pool, which the pool's owner provides. `_PoolState` in _pool.py has the same fields.
struct Memory {
  uint64_t base, usable;      // The start of the range, and how many of its bytes have memory behind them.
  uint64_t in_use;            // The sum of the blocks' ends. It changes across a run that keeps or frees a block.
  uint64_t reserved;          // The answer to `reserve`, or 0.
  void (*grow)(uint64_t);     // Makes `usable` at least that, if it can.
  void (*reserve)(uint64_t);  // Allocates that much outside the range, until the pool is closed.
};

struct Pool : Allocator {
  struct Block {
    uint64_t start, end;
  };
  static constexpr uint64_t kAlignment = 256;

  const Api* api;
  void* info;
  Memory* memory;
  Block* blocks;  // In the order of their addresses, which count from `memory->base`.
  size_t count, capacity;
  bool loading;

  void* allocate(uint64_t bytes) {
    if (!bytes) return nullptr;
    if (!memory || bytes >> 48) return fail();
    if (loading) {
      memory->reserved = 0;
      memory->reserve(bytes);
      return memory->reserved ? reinterpret_cast<void*>(memory->reserved) : fail();
    }
    bytes = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    size_t at = 0;
    uint64_t start = 0;
    while (at < count && blocks[at].start - start < bytes) start = blocks[at++].end;
    if (start + bytes > memory->usable) memory->grow(start + bytes);
    if (start + bytes > memory->usable || !make_room()) return fail();
    memmove(blocks + at + 1, blocks + at, (count++ - at) * sizeof(Block));
    blocks[at] = {start, start + bytes};
    memory->in_use += blocks[at].end;
    return reinterpret_cast<void*>(memory->base + start);
  }

  void release(void* address) {
    for (size_t at = 0; at < count; ++at) {
      if (memory->base + blocks[at].start != reinterpret_cast<uint64_t>(address)) continue;
      memory->in_use -= blocks[at].end;
      memmove(blocks + at, blocks + at + 1, (--count - at) * sizeof(Block));
      return;
    }
  }

  bool make_room() {
    if (count < capacity) return true;
    auto* larger = static_cast<Block*>(realloc(blocks, (2 * capacity + 64) * sizeof(Block)));
    if (larger) blocks = larger, capacity = 2 * capacity + 64;
    return larger;
  }

  // Fails an allocation. ONNX Runtime would use a null pointer as if it were memory, and this library cannot throw.
  // So it asks ONNX Runtime's own allocator for an impossible size, and that allocator throws.
  void* fail() const {
    Allocator* host = nullptr;
    api->GetAllocatorWithDefaultOptions(&host);
    return host->Alloc(host, size_t(1) << 62);
  }
};

inline const Api* registered_api;

inline bool succeeded(const Api& api, Status status) {
  if (status) api.ReleaseStatus(status);
  return !status;
}

}  // namespace kl::ort

// Makes a pool, or returns null. `device` is ONNX Runtime's name for a kind of memory, such as "Cuda".
// The library must have been registered with a session's options.
KL_EXPORT kl::ort::Pool* kl_ort_pool_open(kl::ort::Memory* memory, const char* device, int ordinal) {
  using namespace kl::ort;
  void* info;
  if (!registered_api || !succeeded(*registered_api, registered_api->CreateMemoryInfo(device, 0, ordinal, 0, &info)))
    return nullptr;
  auto* pool = static_cast<Pool*>(calloc(1, sizeof(Pool)));
  if (!pool) return nullptr;
  pool->version = kAllocatorVersion;
  pool->Alloc = [](Allocator* self, size_t bytes) { return static_cast<Pool*>(self)->allocate(bytes); };
  pool->Free = [](Allocator* self, void* address) { static_cast<Pool*>(self)->release(address); };
  pool->Info = [](const Allocator* self) -> const void* { return static_cast<const Pool*>(self)->info; };
  pool->api = registered_api, pool->info = info, pool->memory = memory;
  return pool;
}

// Starts or ends the offer of a pool, and returns whether that worked. While it is offered, sessions that load with
// `session.use_env_allocators` take it. What they allocate while loading is reserved until the pool is closed.
KL_EXPORT bool kl_ort_pool_offer(kl::ort::Pool* pool, bool offered) {
  const kl::ort::Api& api = *pool->api;
  void* environment;
  if (!kl::ort::succeeded(api, api.CreateEnv(kl::ort::kLogErrors, "kernel-lens", &environment))) return false;
  bool done = kl::ort::succeeded(
      api, offered ? api.RegisterAllocator(environment, pool) : api.UnregisterAllocator(environment, pool->info));
  api.ReleaseEnv(environment);
  pool->loading = offered && done;
  return done;
}

// Closes a pool, but leaves the few bytes of the Pool itself allocated: a Python traceback may keep a session alive,
// and that session frees into the pool when it ends.
KL_EXPORT void kl_ort_pool_close(kl::ort::Pool* pool) {
  free(pool->blocks);
  pool->blocks = nullptr, pool->memory = nullptr, pool->count = pool->capacity = 0;
}
