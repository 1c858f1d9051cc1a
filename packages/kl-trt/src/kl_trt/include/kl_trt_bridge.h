// TensorRT gives plugins no bool or uint8 tensors. Those travel as int32, and are converted around the launch.
#pragma once

#include "kl_driver.h"

namespace kl::trt {

constexpr int kOnnxUint8 = 2, kOnnxBool = 9, kBridgeThreads = 256;

inline bool is_bridged(const Buffer& buffer) { return buffer.onnx_type == kOnnxUint8 || buffer.onnx_type == kOnnxBool; }

inline const char kBridgePtx[] = R"ptx(
.version 7.0
.target sm_80
.address_size 64

.visible .entry kl_bridge(.param .u64 words, .param .u64 bytes, .param .u64 count, .param .u32 widen) {
  .reg .pred %past, %widen;
  .reg .u32 %block, %threads, %thread, %value;
  .reg .u64 %index, %lane, %count, %word, %byte;

  mov.u32 %block, %ctaid.x;
  mov.u32 %threads, %ntid.x;
  mov.u32 %thread, %tid.x;
  cvt.u64.u32 %lane, %thread;
  mad.wide.u32 %index, %block, %threads, %lane;
  ld.param.u64 %count, [count];
  setp.ge.u64 %past, %index, %count;
  @%past ret;

  ld.param.u64 %word, [words];
  ld.param.u64 %byte, [bytes];
  mad.lo.u64 %word, %index, 4, %word;
  add.u64 %byte, %byte, %index;
  ld.param.u32 %value, [widen];
  setp.ne.u32 %widen, %value, 0;
  @%widen ld.u8 %value, [%byte];
  @%widen st.u32 [%word], %value;
  @!%widen ld.u32 %value, [%word];
  @!%widen st.u8 [%byte], %value;
  ret;
}
)ptx";

// Copies `count` values from int32 `words` to `bytes`, or back if `widen`.
inline bool bridge(const void* words, void* bytes, Int count, int widen, void* stream, Error& error) {
  if (!count) return true;
  if (driver.substitute) {
    for (Int i = 0; i < count; ++i) {
      if (widen)
        static_cast<int32_t*>(const_cast<void*>(words))[i] = static_cast<uint8_t*>(bytes)[i];
      else
        static_cast<uint8_t*>(bytes)[i] = uint8_t(static_cast<const int32_t*>(words)[i]);
    }
    return true;
  }
  DeviceScope scope;
  if (!scope.enter(stream, uint64_t(bytes), error)) return false;
  static void* kernel;
  if (!acquire(kernel)) {
    Lock lock(driver.busy);
    void *library, *found = kernel;
    if (!found && !(KL_CUDA(cuLibraryLoadData, &library, kBridgePtx, nullptr, nullptr, 0, nullptr, nullptr, 0) &&
                    KL_CUDA(cuLibraryGetKernel, &found, library, "kl_bridge")))
      return false;
    release(kernel, found);
  }
  unsigned blocks = unsigned((count + kBridgeThreads - 1) / kBridgeThreads);
  LaunchConfig config{{blocks, 1, 1}, {kBridgeThreads, 1, 1}, 0, stream, nullptr, 0};
  void* arguments[] = {&words, &bytes, &count, &widen};
  return KL_CUDA(cuLaunchKernelEx, &config, kernel, arguments, nullptr);
}

}  // namespace kl::trt
