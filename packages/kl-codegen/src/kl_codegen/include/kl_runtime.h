// The second half of a launch: choose a variant, pack its parameters and call cuLaunchKernelEx.
// A backend's adapter calls kl::plan, gets its outputs from its runtime, and calls kl::launch.
#pragma once

#include <stdlib.h>

#include "kl_driver.h"
#include "kl_faults.h"
#include "kl_nvtx.h"
#include "kl_plan.h"

namespace kl {

// What an observer sees, once before a launch and once after it is queued.
struct Event {
  const char *node, *op_type;
  void* stream;
  const Int* sizes;
  const uint64_t* addresses;
  const Int* bytes;
  int variant, after;
};

inline void (*observer)(const Event*);

// Whether a cubin that was built for one arch runs on a device. From sm_90 on, Triton emits code for exactly one arch.
// An older cubin also runs on later minor versions: one for sm_80 runs on sm_86.
inline bool arch_fits(int built, int device) {
  return built == device || (built < 90 && built / 10 == device / 10 && built <= device);
}

// One launch, from choosing its variant to queueing it. It lives on the stack, so that a launch allocates nothing.
class Launch {
 public:
  Launch(const Op& op, const Plan& plan, void* stream) : op_(op), plan_(plan), stream_(stream), fault_word_(stream) {}

  bool run(const char* node, const void* const* inputs, void* const* outputs, void* scratch, Error& error) {
    uint64_t any_address = 0;
    for (int i = 0; i < op_.buffer_count; ++i) {
      const Buffer& buffer = op_.buffers[i];
      addresses_[i] = uint64_t(buffer.writes >= 0 ? outputs[buffer.writes] : inputs[buffer.reads]);
      if (plan_.bytes[i]) any_address = addresses_[i];
    }
    DeviceScope scope;
    if (!scope.enter(stream_, any_address, error) || !choose(scope.arch, scope.shared_limit(), error)) return false;
    if (!copy_in_place_inputs(inputs, error) || !shape_grid(error)) return false;
    if (blocks_ && !(pack(scratch, error) && load(scope.device, error))) return false;
    const char* debug = getenv("KERNEL_LENS_DEBUG");
    if (debug && *debug && strcmp(debug, "0") != 0) print();
    Event event{node, op_.op_type, stream_, plan_.sizes, addresses_, plan_.bytes, int(variant_ - op_.variants), 0};
    void (*watch)(const Event*) = acquire(observer);
    if (watch) watch(&event);
    if (blocks_ && !enqueue(error)) return false;
    event.after = 1;
    if (watch) watch(&event);
    return fault_word_.follow_launch(error);
  }

 private:
  const Op& op_;
  const Plan& plan_;
  void* stream_;
  FaultWord fault_word_;
  const Variant* variant_ = nullptr;
  Int blocks_ = 0;
  LaunchConfig config_{};
  uint64_t addresses_[kMaxBuffers];
  Value values_[kMaxValues];
  uint64_t words_[kMaxParams + 2];
  void* arguments_[kMaxParams + 2];
  EncodedMap maps_[kMaxTensorMaps];

  static int value_count(const Param& param) { return param.map ? 1 + 2 * param.map->rank : 1; }

  uint64_t address(const Param& param, const Value& offset) const {
    return param.buffer < 0 ? 0 : addresses_[param.buffer] + offset.i;
  }

  // The first parameter whose address is not the multiple of 16 that the variant assumes, or null.
  const Param* misaligned(const Variant& variant) const {
    const Value* value = values_ + 3;
    for (const Param* param = variant.params; param < variant.params + variant.param_count; ++param) {
      if (param->aligned && param->kind >= Kind::kPointer && address(*param, *value) % 16) return param;
      value += value_count(*param);
    }
    return nullptr;
  }

  // Sets `variant_` to the first variant that fits the GPU, the sizes and the addresses, and computes its `values_`.
  // The message in `error` is replaced as the search gets further, so that it says why none fits.
  bool choose(int arch, int shared_limit, Error& error) {
    error.fail("it was not compiled for this GPU. Compile again with arch=\"sm_%d\"", arch);
    bool explained = false;
    for (variant_ = op_.variants; variant_ < op_.variants + op_.variant_count; ++variant_) {
      if (!arch_fits(variant_->binary->arch, arch)) continue;
      if (!explained) error.fail("no variant covers these sizes. Compile again with them as the example");
      explained = true;
      Math m;
      if (!variant_->guard(m, plan_.sizes) || m.fault) continue;
      if (int needed = variant_->binary->shared_bytes; needed > shared_limit) {
        error.fail(
            "it needs %d bytes of shared memory, and this GPU gives a block %d. Compile again with arch=\"sm_%d\"",
            needed, shared_limit, arch);
        continue;
      }
      variant_->values(m, plan_.sizes, values_);
      if (m.fault) return error.fail("its grid or an argument overflows 64 bits or divides by zero");
      const Param* param = misaligned(*variant_);
      if (!param) return true;
      error.fail("the address of %s is no multiple of 16. Bind tensors at aligned addresses", param->name);
    }
    return false;
  }

  // The kernel updates a buffer at its output's address. If the runtime put the input elsewhere, this copies it there.
  bool copy_in_place_inputs(const void* const* inputs, Error& error) const {
    for (int i = 0; i < op_.buffer_count; ++i) {
      if (op_.buffers[i].reads < 0 || !plan_.bytes[i]) continue;
      uint64_t from = uint64_t(inputs[op_.buffers[i].reads]);
      if (from != addresses_[i] && !KL_CUDA(cuMemcpyDtoDAsync_v2, addresses_[i], from, plan_.bytes[i], stream_))
        return false;
    }
    return true;
  }

  // Sets `config_` and `blocks_`. An empty grid leaves `blocks_` at 0, and nothing is launched.
  bool shape_grid(Error& error) {
    const Binary& binary = *variant_->binary;
    Math m;
    Int grid[3] = {m.mul(values_[0].i, binary.ctas), values_[1].i, values_[2].i};
    config_ = {{0, 0, 0}, {unsigned(binary.threads), 1, 1}, unsigned(binary.shared_bytes), stream_, nullptr, 0};
    if (!grid[0] || !grid[1] || !grid[2]) return true;
    for (int axis = 0; axis < 3; ++axis) {
      Int limit = axis ? 65535 : 2147483647;
      if (m.fault || grid[axis] < 0 || grid[axis] > limit)
        return error.fail("axis %d of its grid is %ld, and CUDA allows 0 to %ld. Use smaller inputs", axis, grid[axis],
                          limit);
      config_.grid[axis] = unsigned(grid[axis]);
    }
    blocks_ = grid[0] * grid[1] * grid[2];
    return true;
  }

  // Fills in `arguments_`. Each scalar goes into the low bytes of a 64-bit word, and the driver reads only as many
  // bytes as the parameter has. Triton's kernels end with two more parameters, of which the first is the scratch.
  bool pack(void* scratch, Error& error) {
    const Value* value = values_ + 3;
    EncodedMap* map = maps_;
    int count = variant_->param_count;
    for (int i = 0; i < count + 2; ++i) arguments_[i] = &words_[i];
    for (int i = 0; i < count; value += value_count(variant_->params[i++])) {
      const Param& param = variant_->params[i];
      switch (param.kind) {
        case Kind::kInteger:
          if (param.bytes < 8 && value->i >> 8 * param.bytes != 0 && value->i >> (8 * param.bytes - 1) != -1)
            return error.fail("%s is %ld, which does not fit its %d bytes", param.name, value->i, param.bytes);
          words_[i] = value->i;
          break;
        case Kind::kHalf: words_[i] = half_bits(value->f); break;
        case Kind::kBFloat: words_[i] = float_bits(value->f) >> 16; break;  // Triton truncates too.
        case Kind::kFloat: words_[i] = float_bits(value->f); break;
        case Kind::kDouble: memcpy(&words_[i], &value->f, 8); break;
        case Kind::kPointer: words_[i] = address(param, *value); break;
        case Kind::kFaultWord:
          if (!fault_word_.choose(words_[i], error)) return false;
          break;
        case Kind::kTensorMap:
          if (!encode(param, value, *map, error)) return false;
          arguments_[i] = map++;
      }
    }
    Math m;
    Int needed = m.mul(blocks_, variant_->binary->scratch_bytes);
    if (needed &&
        (m.fault || needed > plan_.scratch_bytes || !scratch || (uint64_t(scratch) % 128 && !driver.substitute)))
      return error.fail("it needs %ld bytes of scratch memory at a multiple of 128", needed);
    words_[count] = needed ? uint64_t(scratch) : 0;
    words_[count + 1] = 0;
    return true;
  }

  // Encodes a TMA descriptor. The driver lists dimensions from the innermost on. It takes strides in bytes, and
  // leaves out the innermost one.
  bool encode(const Param& param, const Value* value, EncodedMap& encoded, Error& error) const {
    const TensorMap& map = *param.map;
    uint64_t shape[5], strides[5], span = map.element_bytes;
    uint32_t box[5], steps[5] = {1, 1, 1, 1, 1};
    for (int axis = 0; axis < map.rank; ++axis) {
      int flipped = map.rank - 1 - axis;
      box[flipped] = map.box[axis];
      shape[flipped] = value[1 + axis].i;
      strides[flipped] = value[1 + map.rank + axis].i * map.element_bytes;
      span += (shape[flipped] - 1) * strides[flipped];
    }
    if (!KL_CUDA(cuTensorMapEncodeTiled, &encoded, map.element_type, map.rank, address(param, *value), shape,
                 strides + 1, box, steps, 0, map.swizzle, kPromoteL2By128, map.nan_fill))
      return false;
    // Drivers up to CUDA 13.1 set a bit that lets TMA touch memory past a tensor smaller than 128 KiB.
    if (driver.version <= 13010 && span < 128 << 10) encoded.words[1] &= ~(uint64_t(1) << 21);
    return true;
  }

  // Loads the variant's cubin at its first launch, and sets its attributes at its first launch on each device.
  bool load(int device, Error& error) const {
    Binary& binary = *variant_->binary;
    if (acquire(binary.ready_devices) >> device & 1) return true;
    Lock lock(driver.busy);
    void* library;
    if (!binary.kernel &&
        !(KL_CUDA(cuLibraryLoadData, &library, binary.image, nullptr, nullptr, 0, nullptr, nullptr, 0) &&
          KL_CUDA(cuLibraryGetKernel, &binary.kernel, library, binary.entry)))
      return false;
    if (binary.shared_bytes > 48 << 10 &&
        !KL_CUDA(cuKernelSetAttribute, kFunctionDynamicShared, binary.shared_bytes, binary.kernel, device))
      return false;
    if (binary.ctas > 8 && !KL_CUDA(cuKernelSetAttribute, kFunctionNonPortableCluster, 1, binary.kernel, device))
      return false;
    release(binary.ready_devices, binary.ready_devices | uint64_t(1) << device);
    return true;
  }

  bool enqueue(Error& error) {
    const Binary& binary = *variant_->binary;
    LaunchAttribute attributes[4];
    unsigned count = 0;
    if (binary.pdl) attributes[count++] = {kAttributeProgrammatic, {1}};
    if (binary.cooperative) attributes[count++] = {kAttributeCooperative, {1}};
    if (binary.ctas > 1) {
      attributes[count++] = {kAttributeCluster, {unsigned(binary.ctas), 1, 1}};
      attributes[count++] = {kAttributeClusterPolicy, {kClusterSpread}};
    }
    LaunchConfig config = config_;
    config.attributes = attributes;
    config.attribute_count = count;
    return KL_CUDA(cuLaunchKernelEx, &config, binary.kernel, arguments_, nullptr);
  }

  void print() const {
    flockfile(stderr);
    fprintf(stderr, "[kernel-lens] kernel=%s variant=%d {%s} grid=(%u, %u, %u) block=(%u, 1, 1) shared=%u", op_.name,
            int(variant_ - op_.variants), variant_->constants, config_.grid[0], config_.grid[1], config_.grid[2],
            config_.block[0], config_.shared_bytes);
    const Value* value = values_ + 3;
    for (int i = 0; i < variant_->param_count; value += value_count(variant_->params[i++])) {
      const Param& param = variant_->params[i];
      if (param.kind == Kind::kFaultWord) continue;
      if (param.kind >= Kind::kPointer)
        fprintf(stderr, " %s=0x%lx", param.name, address(param, *value));
      else if (param.kind == Kind::kInteger)
        fprintf(stderr, " %s=%ld", param.name, value->i);
      else
        fprintf(stderr, " %s=%g", param.name, value->f);
    }
    fputc('\n', stderr);
    funlockfile(stderr);
  }
};

// Queues the launch that `plan` describes. `inputs` and `outputs` are the node's addresses, without the scratch.
// `node` is the node's name, for observers and profilers.
inline bool launch(const Op& op, const char* node, const Plan& plan, const void* const* inputs, void* const* outputs,
                   void* scratch, void* stream, Error& error) {
  nvtx::Range range(node);
  return Launch(op, plan, stream).run(node, inputs, outputs, scratch, error) || blame(op, plan.sizes, error);
}

}  // namespace kl

// Calls `watch` around every launch of this library, on the launching thread. Null ends that.
KL_EXPORT void kl_set_observer(void (*watch)(const kl::Event*)) { kl::release(kl::observer, watch); }
