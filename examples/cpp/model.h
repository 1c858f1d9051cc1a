// Runs an exported bundle on the GPU at one set of shapes, replaying ONNX Runtime's CUDA graph of it where it can.
//
// It needs ONNX Runtime 1.24 or newer, the CUDA driver's header and nlohmann/json.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <onnxruntime_cxx_api.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <random>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace example {

using Shape = std::vector<int64_t>;

inline void check(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  const char* name = "an unknown error";
  cuGetErrorName(status, &name);
  throw std::runtime_error(std::string("the CUDA driver failed with ") + name);
}

inline std::vector<char> read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || !std::filesystem::is_regular_file(path)) throw std::runtime_error("cannot read " + path.string());
  std::vector<char> bytes(std::filesystem::file_size(path));
  if (!file.read(bytes.data(), bytes.size())) throw std::runtime_error("cannot read all of " + path.string());
  return bytes;
}

// Row-major values on the host.
struct HostTensor {
  Shape shape;
  std::vector<char> bytes;
};

// Row-major values on the GPU. Copies of it share the memory, whose address never changes.
class Tensor {
 public:
  std::string name, dtype;
  Shape shape;
  size_t size;  // In bytes.

  Tensor(std::string name, std::string dtype, Shape shape) : name(name), dtype(dtype), shape(shape) {
    size = type().second;
    for (int64_t extent : shape)
      if (extent < 0 || __builtin_mul_overflow(size, extent, &size))
        throw std::runtime_error("the shape of " + name + " is not valid");
    CUdeviceptr address;
    check(cuMemAlloc(&address, size ? size : 1));
    memory_.reset(reinterpret_cast<void*>(address), [](void* memory) { cuMemFree(CUdeviceptr(memory)); });
  }

  CUdeviceptr address() const { return CUdeviceptr(memory_.get()); }

  Ort::Value value() const {
    Ort::MemoryInfo gpu("Cuda", OrtDeviceAllocator, 0, OrtMemTypeDefault);
    return Ort::Value::CreateTensor(gpu, memory_.get(), size, shape.data(), shape.size(), type().first);
  }

 private:
  std::shared_ptr<void> memory_;

  std::pair<ONNXTensorElementDataType, size_t> type() const {
    // By PyTorch's name: ONNX's number, and the bytes of an element.
    static const std::map<std::string, std::pair<int, size_t>> types = {
        {"bool", {9, 1}},      {"int8", {3, 1}},           {"int16", {5, 2}},        {"int32", {6, 4}},
        {"int64", {7, 8}},     {"uint8", {2, 1}},          {"uint16", {4, 2}},       {"uint32", {12, 4}},
        {"uint64", {13, 8}},   {"float16", {10, 2}},       {"float32", {1, 4}},      {"float64", {11, 8}},
        {"bfloat16", {16, 2}}, {"float8_e4m3fn", {17, 1}}, {"float8_e5m2", {19, 1}},
    };
    auto [number, bytes] = types.at(dtype);
    return {ONNXTensorElementDataType(number), bytes};
  }
};

// A replay reads and writes the addresses that it was captured with, whatever tensors a run is given. So the model owns
// them: fill `inputs` on `stream()`, call `run`, and read `results`.
class Model {
 public:
  std::vector<Tensor> inputs, states, results;
  std::string why_not_replayed;  // Empty if runs are replayed.

  // `first` has the inputs of the first run, and fixes their shapes.
  Model(Ort::Env& env, const std::filesystem::path& folder, const std::vector<HostTensor>& first, bool replay = true)
      : folder_(folder), manifest_(nlohmann::json::parse(read_file(folder / "manifest.json"))) {
    require_one_onnx_graph();
    declare_inputs(first);
    if (!replay) why_not_replayed = "it was turned off";
    open_session(env);
    watch_faults();
    reset(first);
    declare_outputs();
    // The run that captures executes the model several times, and each of them updates the state.
    reset(first);
    execute();
    reset(first);
  }

  CUstream stream() const { return gpu_.stream; }

  // It returns when the results are ready.
  void run() {
    // ONNX Runtime keeps a graph for each thread, and would capture again.
    if (std::this_thread::get_id() != thread_) throw std::runtime_error("run a model on the thread that loaded it");
    execute();
    if (int64_t found = std::exchange(*gpu_.fault_word, 0)) throw std::runtime_error(describe_fault(found));
  }

  void write(const Tensor& tensor, const std::vector<char>& bytes) {
    if (bytes.size() != tensor.size)
      throw std::runtime_error(tensor.name + " is " + tensor.dtype + " and takes " + std::to_string(tensor.size) +
                               " bytes at that shape, not " + std::to_string(bytes.size()));
    if (tensor.size) check(cuMemcpyHtoDAsync(tensor.address(), bytes.data(), tensor.size, stream()));
    check(cuStreamSynchronize(stream()));
  }

  std::vector<char> read(const Tensor& tensor) {
    std::vector<char> bytes(tensor.size);
    if (tensor.size) check(cuMemcpyDtoHAsync(bytes.data(), tensor.address(), tensor.size, stream()));
    check(cuStreamSynchronize(stream()));
    return bytes;
  }

 private:
  struct Gpu {
    CUstream stream;
    int64_t* fault_word;
    void (*report_faults)(int64_t*) = [](int64_t*) {};

    Gpu() {
      CUcontext context;
      check(cuInit(0));
      check(cuDevicePrimaryCtxRetain(&context, 0));
      check(cuCtxSetCurrent(context));
      check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
      check(cuMemHostAlloc(reinterpret_cast<void**>(&fault_word), sizeof(int64_t), CU_MEMHOSTALLOC_DEVICEMAP));
    }
    Gpu(const Gpu&) = delete;
    ~Gpu() {
      report_faults(nullptr);
      cuMemFreeHost(fault_word);
      cuStreamDestroy(stream);
    }
  };

  // The arguments of a run.
  struct Bound {
    std::vector<Tensor> tensors;
    std::vector<const char*> names;
    std::vector<Ort::Value> values;

    explicit Bound(std::vector<Tensor> all = {}) : tensors(std::move(all)) {
      for (const Tensor& tensor : tensors) {
        names.push_back(tensor.name.c_str());
        values.push_back(tensor.value());
      }
    }
  };

  std::filesystem::path folder_, library_;
  const nlohmann::json manifest_;
  std::thread::id thread_ = std::this_thread::get_id();
  uint64_t seed_ = uint64_t(std::random_device()()) << 32 | std::random_device()();
  Gpu gpu_;
  Bound feeds_, fetches_;
  std::vector<std::pair<Tensor, Tensor>> copies_;  // Each update that cannot be made in place, and its target.
  Ort::RunOptions run_options_;
  Ort::Session session_{nullptr};

  const nlohmann::json& listed(const char* what) const { return manifest_.at("signature").at(what); }

  const Tensor& graph_input(size_t at) const { return at < inputs.size() ? inputs[at] : states.at(at - inputs.size()); }

  // An entry of index_checks is a whole sentence, or names the operator that got an index.
  std::string describe_fault(int64_t found) const {
    std::string entry = manifest_["index_checks"].at((found & 0xffff) - 1), value = std::to_string(found >> 16);
    const std::string placeholder = "{value}";
    if (size_t at = entry.find(placeholder); at != entry.npos) return entry.replace(at, placeholder.size(), value);
    if (!entry.empty() && entry.back() == '.') return entry;
    return "the index " + value + " is out of range for " + entry;
  }

  void require_one_onnx_graph() {
    if (manifest_.at("format_version") > 3) throw std::runtime_error("the bundle's format is newer than this program");
    if (!manifest_.value("more_graphs", nlohmann::json()).empty())
      throw std::runtime_error("the bundle has several graphs, and this program runs one. Serve it from Python");
    if (!manifest_.at("backends").contains("onnx"))
      throw std::runtime_error("the bundle was not built for ONNX Runtime. Compile it with backends=[\"onnx\"]");
    library_ = std::filesystem::absolute(folder_) / manifest_["backends"]["onnx"].at("libraries").at(0);
  }

  void declare_inputs(const std::vector<HostTensor>& first) {
    if (first.size() != listed("inputs").size())
      throw std::runtime_error("the model takes " + std::to_string(listed("inputs").size()) + " inputs, not " +
                               std::to_string(first.size()));
    for (const auto& info : listed("inputs"))
      inputs.emplace_back(info.at("name"), info.at("dtype"), first[inputs.size()].shape);
    for (const auto& info : listed("states"))
      states.emplace_back(info.at("name"), info.at("dtype"), info.at("shape").get<Shape>());

    // ONNX Runtime would copy an input that no node reads to the host, which a capture cannot do.
    std::istringstream numbers(manifest_["backends"]["onnx"].at("settings").value("unread_inputs", ""));
    std::set<size_t> unread{std::istream_iterator<size_t>(numbers), {}};
    std::vector<Tensor> feeds;
    for (size_t at = 0; at < inputs.size() + states.size(); ++at)
      if (!unread.count(at)) feeds.push_back(graph_input(at));
    feeds_ = Bound(feeds);
  }

  void open_session(Ort::Env& env) {
    if (why_not_replayed.empty()) {
      try {
        session_ = load(env);
        why_not_replayed = find_tensor_on_host();
      } catch (const Ort::Exception& error) {
        // It refuses a graph with control flow, or one that copies between the host and the GPU.
        if (std::string(error.what()).find("graph capture") == std::string::npos) throw;
        why_not_replayed = error.what();
      }
      if (why_not_replayed.empty()) return;
      session_ = Ort::Session(nullptr);
    }
    session_ = load(env);
  }

  Ort::Session load(Ort::Env& env) const {
    Ort::SessionOptions options;
    options.SetGraphOptimizationLevel(ORT_ENABLE_EXTENDED);
    // These would store fills as weights, replace buffers that a graph holds, or hide a NaN.
    options.AddConfigEntry(
        "optimization.disable_specified_optimizers",
        "ConstantFolding;MatMulAddFusion;GemmSumFusion;MatMulScaleFusion;Pad_Fusion;GatherToSliceFusion");
    options.AddConfigEntry("session.use_device_allocator_for_initializers", "1");
    options.DisableMemPattern();
    options.SetIntraOpNumThreads(1);
    options.RegisterCustomOpsLibrary(library_.c_str());

    // ONNX Runtime multiplies float32 matrices as TF32 by default, and PyTorch does not.
    bool tf32 = manifest_.at("matmul_tf32") && manifest_.at("conv_tf32");
    Ort::CUDAProviderOptions cuda;
    cuda.Update({{"use_tf32", tf32 ? "1" : "0"},
                 {"cudnn_conv_algo_search", "HEURISTIC"},
                 {"enable_cuda_graph", why_not_replayed.empty() ? "1" : "0"}});
    cuda.UpdateWithValue("user_compute_stream", stream());
    options.AppendExecutionProvider_CUDA_V2(*cuda);
    return Ort::Session(env, (folder_ / "model.onnx").c_str(), options);
  }

  // ONNX Runtime also captures a graph whose nodes on the CPU read an input or make an output. A replay skips those.
  std::string find_tensor_on_host() const {
    std::set<std::string> fed(feeds_.names.begin(), feeds_.names.end());
    auto input_names = session_.GetInputNames(), output_names = session_.GetOutputNames();
    auto input_places = session_.GetMemoryInfoForInputs(), output_places = session_.GetMemoryInfoForOutputs();
    for (size_t at = 0; at < input_names.size(); ++at)
      if (fed.count(input_names[at]) && input_places[at].GetDeviceType() != OrtMemoryInfoDeviceType_GPU)
        return input_names[at] + " is read on the CPU";
    for (size_t at = 0; at < output_names.size(); ++at)
      if (output_places[at].GetDeviceType() != OrtMemoryInfoDeviceType_GPU)
        return output_names[at] + " is made on the CPU";
    return "";
  }

  // A replay does not call the plugin, so only the host can notice that a kernel met an index out of range.
  void watch_faults() {
    if (manifest_.value("index_checks", nlohmann::json()).empty()) return;
    void* found = dlsym(dlopen(library_.c_str(), RTLD_NOW), "kl_report_faults");
    if (!found) throw std::runtime_error(dlerror());
    gpu_.report_faults = reinterpret_cast<decltype(gpu_.report_faults)>(found);
  }

  // A plain run, in which ONNX Runtime allocates the results, shows their shapes.
  void declare_outputs() {
    std::vector<const char*> names;
    for (const char* kind : {"results", "updates"})
      for (const auto& info : listed(kind)) names.push_back(info.at("name").get_ref<const std::string&>().c_str());
    std::vector<Ort::Value> made(names.size());
    Ort::RunOptions plain;
    plain.AddConfigEntry("gpu_graph_id", "-1");
    run_session(plain, names, made);

    for (const auto& info : listed("results")) {
      Shape shape = made[results.size()].GetTensorTypeAndShapeInfo().GetShape();
      results.emplace_back(info.at("name"), info.at("dtype"), shape);
    }
    std::vector<Tensor> fetches = results;
    for (const auto& update : listed("updates")) {
      const Tensor& target = graph_input(update.at("target"));
      fetches.push_back(update.at("in_place") ? target : Tensor("", target.dtype, target.shape));
      fetches.back().name = update.at("name");
      if (!update.at("in_place")) copies_.emplace_back(fetches.back(), target);
    }
    fetches_ = Bound(fetches);
  }

  void reset(const std::vector<HostTensor>& first) {
    for (size_t at = 0; at < inputs.size(); ++at) write(inputs[at], first[at].bytes);
    for (size_t at = 0; at < states.size(); ++at) {
      std::vector<char> bytes = read_file(folder_ / "state" / (std::to_string(at) + ".bin"));
      // That state starts with the seed. With the file's, every process would draw the same numbers.
      if (listed("states").at(at).at("label") == "torch.random" && bytes.size() >= sizeof seed_)
        std::memcpy(bytes.data(), &seed_, sizeof seed_);
      write(states[at], bytes);
    }
    *gpu_.fault_word = 0;
  }

  void run_session(const Ort::RunOptions& options, const std::vector<const char*>& names,
                   std::vector<Ort::Value>& made) {
    gpu_.report_faults(gpu_.fault_word);
    session_.Run(options, feeds_.names.data(), feeds_.values.data(), feeds_.names.size(), names.data(), made.data(),
                 names.size());
  }

  void execute() {
    run_session(run_options_, fetches_.names, fetches_.values);
    for (const auto& [update, target] : copies_)
      if (target.size) check(cuMemcpyDtoDAsync(target.address(), update.address(), target.size, stream()));
    check(cuStreamSynchronize(stream()));
  }
};

}  // namespace example
