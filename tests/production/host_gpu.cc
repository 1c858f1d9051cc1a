// Stands in for a GPU under the C++ host: the driver's memory is the host's, and the CUDA provider is the CPU's.
//
// With enable_cuda_graph it keeps ONNX Runtime's rules. A session's first run executes three times, and each later one
// uses that run's tensors, whatever it is given. It prints the address of each weight that a session is given.
//
// KL_TEST_CAPTURE is "refused" or "on-host" for a graph that has no capture. KL_TEST_ARCH is the GPU's, as in 86.
#include <cuda.h>
#include <onnxruntime_c_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

// clang-format off
#define DRIVER(call, ...) CUresult call { __VA_ARGS__; return CUDA_SUCCESS; }

static int arch() { return getenv("KL_TEST_ARCH") ? atoi(getenv("KL_TEST_ARCH")) : 90; }

DRIVER(cuInit(unsigned))
DRIVER(cuGetErrorName(CUresult, const char**))
DRIVER(cuDeviceGet(CUdevice* device, int ordinal), *device = ordinal)
DRIVER(cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice),
       *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? arch() / 10 : arch() % 10)
DRIVER(cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice), *context = nullptr)
DRIVER(cuCtxSetCurrent(CUcontext))
DRIVER(cuStreamCreate(CUstream* stream, unsigned), *stream = nullptr)
DRIVER(cuStreamDestroy(CUstream))
DRIVER(cuStreamSynchronize(CUstream))
DRIVER(cuMemAlloc(CUdeviceptr* address, size_t size), *address = CUdeviceptr(memset(malloc(size), 0xff, size)))
DRIVER(cuMemFree(CUdeviceptr address), free((void*)address))
DRIVER(cuMemHostAlloc(void** address, size_t size, unsigned), *address = malloc(size))
DRIVER(cuMemFreeHost(void* address), free(address))
DRIVER(cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t n, CUstream), memset((void*)to, byte, n))
DRIVER(cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t n, CUstream), memcpy((void*)to, from, n))
DRIVER(cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t n, CUstream), memcpy(to, (void*)from, n))
DRIVER(cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t n, CUstream), memcpy((void*)to, (void*)from, n))
// clang-format on

extern "C" const OrtApiBase* __real_OrtGetApiBase();

static const OrtApi& real() { return *__real_OrtGetApiBase()->GetApi(ORT_API_VERSION); }

struct Capture {
  bool is_enabled, is_done;
  std::vector<const OrtValue*> inputs;
  std::vector<OrtValue*> outputs;
};

static bool next_session_captures;
static std::map<OrtSession*, Capture> captures;

static bool graph_is(const std::string& kind) { return getenv("KL_TEST_CAPTURE") && kind == getenv("KL_TEST_CAPTURE"); }

static OrtStatus* run(OrtSession* session, const OrtRunOptions* options, const char* const* input_names,
                      const OrtValue* const* inputs, size_t input_count, const char* const* output_names,
                      size_t output_count, OrtValue** outputs) noexcept {
  int times = 1;
  if (Capture& capture = captures.at(session); capture.is_enabled) {
    if (graph_is("on-host")) return real().CreateStatus(ORT_FAIL, "a replay would skip the nodes on the CPU");
    if (!capture.is_done) {
      capture = {true, true, {inputs, inputs + input_count}, {outputs, outputs + output_count}};
      times = 3;
    }
    inputs = capture.inputs.data();
    outputs = capture.outputs.data();
  }
  OrtStatus* status = nullptr;
  while (times-- && !status)
    status = real().Run(session, options, input_names, inputs, input_count, output_names, output_count, outputs);
  return status;
}

static OrtApi with_stand_ins(OrtApi api) {
  api.Run = run;
  api.CreateSessionFromArray = [](const OrtEnv* env, const void* model, size_t size, const OrtSessionOptions* options,
                                  OrtSession** made) noexcept {
    OrtStatus* status = real().CreateSessionFromArray(env, model, size, options, made);
    if (!status) captures[*made] = {next_session_captures, false, {}, {}};
    return status;
  };
  api.AddInitializer = [](OrtSessionOptions* options, const char* name, const OrtValue* value) noexcept {
    void* address;
    if (OrtStatus* status = real().GetTensorMutableData(const_cast<OrtValue*>(value), &address)) return status;
    printf("weight: %p\n", address);
    return real().AddInitializer(options, name, value);
  };
  api.CreateMemoryInfo = [](const char*, OrtAllocatorType kind, int, OrtMemType type, OrtMemoryInfo** made) noexcept {
    return real().CreateCpuMemoryInfo(kind, type, made);
  };
  api.MemoryInfoGetDeviceType = [](const OrtMemoryInfo*, OrtMemoryInfoDeviceType* type) noexcept {
    *type = graph_is("on-host") ? OrtMemoryInfoDeviceType_CPU : OrtMemoryInfoDeviceType_GPU;
  };
  api.UpdateCUDAProviderOptions = [](OrtCUDAProviderOptionsV2*, const char* const* keys, const char* const* values,
                                     size_t count) noexcept -> OrtStatus* {
    for (size_t at = 0; at < count; ++at)
      if (strcmp(keys[at], "enable_cuda_graph") == 0) next_session_captures = *values[at] == '1';
    return nullptr;
  };
  api.SessionOptionsAppendExecutionProvider_CUDA_V2 = [](OrtSessionOptions*, const OrtCUDAProviderOptionsV2*) noexcept {
    if (!next_session_captures || !graph_is("refused")) return static_cast<OrtStatus*>(nullptr);
    return real().CreateStatus(ORT_FAIL, "This session cannot use the graph capture feature");
  };
  return api;
}

extern "C" const OrtApiBase* __wrap_OrtGetApiBase() {
  static const OrtApi api = with_stand_ins(real());
  static const OrtApiBase base{[](uint32_t) noexcept { return &api; }, __real_OrtGetApiBase()->GetVersionString};
  return &base;
}
