// Runs an exported bundle on the GPU through ONNX Runtime, with no Python. Every failure is a std::exception.
//
//   kernel_lens::Bundle bundle(env, "deploy/");
//   kernel_lens::Call step(bundle, "decode", {tokens, positions});
//   step.run();
//   std::vector<char> logits = step.read(step.results[0]);
//
// It needs ONNX Runtime 1.24 or newer, the CUDA driver's header and nlohmann/json.
#pragma once

#include <dlfcn.h>

#include <utility>

#include "bundle.h"

namespace kernel_lens {

// One method at one set of shapes. All calls of a bundle share its state and its weights.
//
// A replay reads and writes the addresses that it was captured with, whatever tensors a run is given. So the call owns
// them: fill `inputs` with `write` or on `stream()`, call `run`, and read `results`.
class Call {
 public:
  const Graph& graph;
  std::vector<Tensor> inputs, states, results;
  std::string why_not_replayed;  // Empty if runs are replayed.

  // `first` has the inputs of the first run, and fixes their shapes. Making a call leaves the state as it is.
  //
  // With `replay`, the call loads a session of its own, and captures a CUDA graph. Without, it shares a session with
  // other such calls, and is cheap enough to make for each request.
  Call(Bundle& bundle, const std::string& method, const std::vector<HostTensor>& first, bool replay = true)
      : graph(choose_graph(bundle.graphs, method, shapes_of(first))), bundle_(bundle), gpu_(bundle.gpu) {
    bundle.require_own_thread();
    const Sizes sizes = graph.sizes_of(shapes_of(first));
    declare_inputs(sizes);
    declare_outputs(sizes);
    write_inputs(first);
    if (replay)
      open_replaying_session();
    else
      why_not_replayed = "it was turned off";
    if (!why_not_replayed.empty()) session_ = bundle.plain_session(graph);
    watch_faults();
    if (why_not_replayed.empty()) capture(first);
  }

  Call(const Call&) = delete;

  CUstream stream() const { return gpu_.stream(); }
  void write(const Tensor& tensor, const std::vector<char>& bytes) { gpu_.write(tensor, bytes); }
  std::vector<char> read(const Tensor& tensor) { return gpu_.read(tensor); }

  // It returns when the results are ready, and throws if a kernel's check has failed, as for an index out of range.
  void run() {
    bundle_.require_own_thread();
    if (int64_t fault = execute()) throw std::runtime_error(graph.describe_fault(fault));
  }

 private:
  // The inputs or the outputs of a run, as ONNX Runtime takes them.
  struct Arguments {
    std::vector<Tensor> tensors;
    std::vector<const char*> names;
    std::vector<Ort::Value> values;

    void set(const Gpu& gpu, std::vector<Tensor> all) {
      tensors = std::move(all);
      for (const Tensor& tensor : tensors) {
        names.push_back(tensor.name.c_str());
        values.push_back(gpu.value_of(tensor));
      }
    }
  };

  Bundle& bundle_;
  const Gpu& gpu_;
  Arguments feeds_, fetches_;
  std::vector<std::pair<Tensor, Tensor>> copies_;  // Each update that cannot be made in place, and its target.
  void (*report_faults_)(int64_t*) = [](int64_t*) {};
  Ort::RunOptions run_options_;
  std::shared_ptr<Ort::Session> session_;

  static std::vector<Shape> shapes_of(const std::vector<HostTensor>& tensors) {
    std::vector<Shape> shapes;
    for (const HostTensor& tensor : tensors) shapes.push_back(tensor.shape);
    return shapes;
  }

  const Tensor& graph_input(size_t at) const { return at < inputs.size() ? inputs[at] : states.at(at - inputs.size()); }

  void declare_inputs(const Sizes& sizes) {
    for (const Json& info : graph.signature("inputs")) inputs.push_back(gpu_.with_memory(Tensor(info, sizes)));
    for (const Tensor& shared : bundle_.states) {  // Each graph has its own name and shape for a state.
      Tensor& own = states.emplace_back(graph.signature("states").at(states.size()), sizes);
      if (own.size != shared.size) throw std::runtime_error("the bundle's graphs disagree about " + shared.name);
      own.memory = shared.memory;
    }
    // ONNX Runtime would copy an input that no node reads to the host, which a capture cannot do.
    const std::set<size_t> unread = graph.unread_inputs();
    std::vector<Tensor> feeds;
    for (size_t at = 0; at < inputs.size() + states.size(); ++at)
      if (!unread.count(at)) feeds.push_back(graph_input(at));
    feeds_.set(gpu_, feeds);
  }

  void declare_outputs(const Sizes& sizes) {
    for (const Json& info : graph.signature("results")) results.push_back(gpu_.with_memory(Tensor(info, sizes)));
    std::vector<Tensor> fetches = results;
    for (const Json& update : graph.signature("updates")) {
      const Tensor& target = graph_input(update.at("target"));
      const bool in_place = update.at("in_place");
      fetches.push_back(in_place ? target : gpu_.with_memory(target));
      fetches.back().name = update.at("name");
      if (!in_place) copies_.emplace_back(fetches.back(), target);
    }
    fetches_.set(gpu_, fetches);
  }

  void write_inputs(const std::vector<HostTensor>& values) {
    for (size_t at = 0; at < inputs.size(); ++at) write(inputs[at], values[at].bytes);
  }

  // Loads a session that replays, or else sets `why_not_replayed`.
  void open_replaying_session() {
    try {
      session_ = bundle_.new_session(graph, /*replays=*/true);
      why_not_replayed = find_tensor_on_host();
    } catch (const Ort::Exception& error) {
      // It refuses a graph with control flow, or one that copies between the host and the GPU.
      if (std::string(error.what()).find("graph capture") == std::string::npos) throw;
      why_not_replayed = error.what();
    }
  }

  // ONNX Runtime also captures a graph whose nodes on the CPU read an input or make an output. A replay skips those.
  std::string find_tensor_on_host() const {
    std::set<std::string> fed(feeds_.names.begin(), feeds_.names.end());
    auto input_names = session_->GetInputNames(), output_names = session_->GetOutputNames();
    auto input_places = session_->GetMemoryInfoForInputs(), output_places = session_->GetMemoryInfoForOutputs();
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
    if (graph.manifest.value("index_checks", Json()).empty()) return;
    void* library = dlopen(bundle_.files.path_of(graph.library()).c_str(), RTLD_NOW);
    void* found = library ? dlsym(library, "kl_report_faults") : nullptr;
    if (!found) throw std::runtime_error(dlerror());
    report_faults_ = reinterpret_cast<decltype(report_faults_)>(found);
  }

  // The run that captures executes the graph several times, so what the graph updates is put back afterwards.
  void capture(const std::vector<HostTensor>& first) {
    std::vector<std::pair<Tensor, std::vector<char>>> saved;
    for (const Json& update : graph.signature("updates"))
      if (size_t at = update.at("target"); at >= inputs.size())
        saved.emplace_back(graph_input(at), read(graph_input(at)));
    std::exception_ptr failure;
    try {
      execute();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    for (const auto& [state, bytes] : saved) write(state, bytes);
    if (failure) std::rethrow_exception(failure);
    write_inputs(first);
  }

  // Runs the graph once, and returns the fault word.
  int64_t execute() {
    gpu_.make_current();
    *gpu_.fault_word() = 0;
    report_faults_(gpu_.fault_word());
    try {
      session_->Run(run_options_, feeds_.names.data(), feeds_.values.data(), feeds_.names.size(), fetches_.names.data(),
                    fetches_.values.data(), fetches_.names.size());
    } catch (...) {
      report_faults_(nullptr);
      throw;
    }
    report_faults_(nullptr);
    for (const auto& [update, target] : copies_)
      if (target.size) check(cuMemcpyDtoDAsync(target.address(), update.address(), target.size, stream()));
    gpu_.wait();
    return *gpu_.fault_word();
  }
};

// A base class of Model, so that the bundle is made before the call and destroyed after it.
struct OwnBundle {
  Bundle bundle;

  OwnBundle(Ort::Env& env, const std::filesystem::path& folder) : bundle(env, folder) {}
};

// A bundle together with one call of its first method, for a model that needs no more.
class Model : public OwnBundle, public Call {
 public:
  Model(Ort::Env& env, const std::filesystem::path& folder, const std::vector<HostTensor>& first, bool replay = true)
      : OwnBundle(env, folder), Call(bundle, bundle.first_method(), first, replay) {}
};

}  // namespace kernel_lens
