// An exported bundle on one GPU: its weights and its state, once for all of its methods.
#pragma once

#include <random>

#include "gpu.h"

namespace kernel_lens {

// A bundle is used on the thread that made it. `env` must outlive it, and it must outlive its calls.
class Bundle {
 public:
  const Files files;
  const Gpu gpu;
  const std::vector<Graph> graphs;  // Those that run on this GPU.
  std::vector<Tensor> states;       // The buffers that the methods change, by their names in the module.

  // It checks every file, and gives the state its first values. Weights are uploaded when a call first needs them.
  Bundle(Ort::Env& env, const std::filesystem::path& folder, int device = 0)
      : files(folder), gpu(device), graphs(graphs_for(files.manifest(), gpu.arch())), env_(env) {
    if (!files.manifest().at("backends").contains("onnx"))
      throw std::runtime_error("the bundle was not built for ONNX Runtime. Compile it with backends=[\"onnx\"]");
    for (const Json& info : graphs.at(0).signature("states")) {
      states.push_back(gpu.with_memory(Tensor(info, Sizes())));
      states.back().name = info.at("label");
    }
    reset_state();
  }

  Bundle(const Bundle&) = delete;

  // The method that was compiled first.
  std::string first_method() const { return Graph(0, files.manifest()).method(); }

  // Gives the state the values that it had when compiling. The random numbers start again, from the same seed.
  void reset_state() {
    for (size_t at = 0; at < states.size(); ++at) {
      const std::string name = "state/" + std::to_string(at) + ".bin";
      if (files.has(name))
        gpu.load(states[at], files.path_of(name), 0);
      else
        gpu.clear(states[at]);
    }
    files.require_in_place();
    manual_seed(seed_);
  }

  // Starts the model's random numbers anew. Until then, each Bundle has a random seed.
  void manual_seed(uint64_t seed) {
    seed_ = seed;
    const uint64_t seed_and_count[] = {seed, 0};
    for (const Tensor& state : states)
      if (state.name == "torch.random" && state.size == sizeof seed_and_count)
        gpu.write(state.address(), seed_and_count, state.size);
  }

 private:
  friend class Call;

  // The weights of one graph that it takes from the bundle. ONNX Runtime loads the small ones itself.
  using Weights = std::vector<std::pair<Tensor, Ort::Value>>;

  Ort::Env& env_;
  const std::thread::id thread_ = std::this_thread::get_id();
  uint64_t seed_ = uint64_t(std::random_device()()) << 32 | std::random_device()();
  std::map<std::pair<uint64_t, size_t>, std::shared_ptr<void>> uploaded_;  // By offset and size in weights.bin.
  std::map<size_t, Weights> weights_;                                      // By the graph's number.
  std::map<size_t, std::shared_ptr<Ort::Session>> plain_sessions_;         // Likewise.

  // ONNX Runtime keeps a CUDA graph for each thread. On another, it would capture again and update the state thrice.
  void require_own_thread() const {
    if (std::this_thread::get_id() != thread_) throw std::runtime_error("use a bundle on the thread that loaded it");
  }

  // The session that runs the graph at any shapes, with no replay.
  std::shared_ptr<Ort::Session> plain_session(const Graph& graph) {
    std::shared_ptr<Ort::Session>& session = plain_sessions_[graph.number];
    if (!session) session = new_session(graph, /*replays=*/false);
    return session;
  }

  std::shared_ptr<Ort::Session> new_session(const Graph& graph, bool replays) {
    files.require_in_place();
    Ort::SessionOptions options;
    options.SetGraphOptimizationLevel(ORT_ENABLE_EXTENDED);
    // These would store fills as weights, replace buffers that a graph holds, or hide a NaN.
    options.AddConfigEntry(
        "optimization.disable_specified_optimizers",
        "ConstantFolding;MatMulAddFusion;GemmSumFusion;MatMulScaleFusion;Pad_Fusion;GatherToSliceFusion");
    options.AddConfigEntry("session.use_device_allocator_for_initializers", "1");
    options.AddConfigEntry("session.model_external_initializers_file_folder_path", files.folder.c_str());
    options.DisableMemPattern();
    options.SetIntraOpNumThreads(1);
    options.RegisterCustomOpsLibrary(files.path_of(graph.library()).c_str());
    for (const auto& [tensor, value] : weights_of(graph)) options.AddInitializer(tensor.name.c_str(), value);

    Ort::CUDAProviderOptions cuda;
    cuda.Update({{"device_id", std::to_string(gpu.ordinal)},
                 {"use_tf32", graph.tf32_switch() ? "1" : "0"},
                 {"cudnn_conv_algo_search", "HEURISTIC"},
                 {"enable_cuda_graph", replays ? "1" : "0"}});
    cuda.UpdateWithValue("user_compute_stream", gpu.stream());
    options.AppendExecutionProvider_CUDA_V2(*cuda);

    // Given a path, ONNX Runtime would look for weights.bin beside it, where only the first graph has it.
    const std::vector<char> model = read_file(files.path_of(graph.file("model.onnx")));
    auto session = std::make_shared<Ort::Session>(env_, model.data(), model.size(), options);
    files.require_in_place();
    return session;
  }

  const Weights& weights_of(const Graph& graph) {
    if (!weights_.count(graph.number)) weights_[graph.number] = upload_weights(graph);
    return weights_[graph.number];
  }

  // Uploads the graph's weights that no other graph has. They share one allocation, since each would be rounded up.
  Weights upload_weights(const Graph& graph) {
    const std::string index = graph.file("onnx/weights.json");
    if (!files.has(index)) return {};
    std::vector<std::pair<Tensor, uint64_t>> listed;  // Each with its offset.
    size_t missing_bytes = 0;
    auto aligned = [](size_t size) { return (size + 255) / 256 * 256; };
    for (const Json& row : Json::parse(read_file(files.path_of(index)))) {
      const auto& [tensor, offset] = listed.emplace_back(Tensor(row.at(0), row.at(1), row.at(2)), row.at(3));
      if (!uploaded_.count({offset, tensor.size})) missing_bytes += aligned(tensor.size);
    }
    const std::shared_ptr<void> memory = gpu.allocate(missing_bytes);
    char* next = static_cast<char*>(memory.get());
    Weights weights;
    for (auto& [tensor, offset] : listed) {
      if (!uploaded_.count({offset, tensor.size})) {
        tensor.memory = std::shared_ptr<void>(memory, next);
        next += aligned(tensor.size);
        gpu.load(tensor, files.path_of("weights.bin"), offset);
        uploaded_[{offset, tensor.size}] = tensor.memory;
      }
      tensor.memory = uploaded_[{offset, tensor.size}];
      weights.emplace_back(tensor, gpu.value_of(tensor));
    }
    return weights;
  }
};

}  // namespace kernel_lens
