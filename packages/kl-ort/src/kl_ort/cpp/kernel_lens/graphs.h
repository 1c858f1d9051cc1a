// A bundle's graphs, and which of them serves a call.
#pragma once

#include <set>
#include <sstream>

#include "expressions.h"

namespace kernel_lens {

using Shape = std::vector<int64_t>;

// Whether a cubin for an arch such as "sm_80" runs on a GPU such as 86. From sm_90 on, it runs only on its own.
inline bool arch_fits(const std::string& built, int gpu) {
  int ours = std::stoi(built.substr(3));
  return ours == gpu || (ours < 90 && ours / 10 == gpu / 10 && ours <= gpu);
}

inline Shape shape_at(const Json& tensor, const Sizes& sizes) {
  Evaluator evaluate(sizes);
  Shape shape;
  for (const Json& extent : tensor.at("shape")) shape.push_back(evaluate(extent));
  return shape;
}

// One graph of a bundle. It refers to its part of the manifest, which must outlive it.
class Graph {
 public:
  const size_t number;
  const Json& manifest;

  Graph(size_t number, const Json& manifest) : number(number), manifest(manifest) {}

  std::string method() const { return manifest.value("method", "forward"); }
  bool is_specialised() const { return manifest.value("specialised", false); }
  size_t arch_count() const { return manifest.at("archs").size(); }
  const Json& signature(const char* field) const { return manifest.at("signature").at(field); }

  // The name in the bundle of one of this graph's own files.
  std::string file(const std::string& name) const {
    return number ? "graphs/" + std::to_string(number) + "/" + name : name;
  }

  std::string library() const { return file(manifest.at("backends").at("onnx").at("libraries").at(0)); }

  bool runs_on(int gpu) const {
    const Json& archs = manifest.at("archs");
    return std::any_of(archs.begin(), archs.end(), [&](const Json& arch) { return arch_fits(arch, gpu); });
  }

  std::string setting(const char* name) const {
    return manifest.at("backends").at("onnx").at("settings").value(name, "");
  }

  // ONNX Runtime's `use_tf32`. It is on if PyTorch allowed TF32 for both matmuls and convolutions, or if the graph has
  // neither in float32: when it is off, ONNX Runtime logs errors for float16 convolutions.
  bool tf32_switch() const {
    return (manifest.at("matmul_tf32") && manifest.at("conv_tf32")) || setting("tf32") == "unused";
  }

  // The positions of the inputs and states that no node reads.
  std::set<size_t> unread_inputs() const {
    std::istringstream numbers(setting("unread_inputs"));
    std::set<size_t> unread;
    for (size_t position; numbers >> position;) unread.insert(position);
    return unread;
  }

  // The symbols' values for inputs of these shapes, which must have the right ranks.
  Sizes sizes_of(const std::vector<Shape>& shapes) const {
    Sizes sizes;
    for (const Json& source : signature("sources")) {
      int64_t extent = shapes.at(source.at("tensor")).at(source.at("axis"));
      sizes[source.at("symbol")] = kl::Math().floordiv(extent - int64_t(source.at("offset")), source.at("scale"));
    }
    return sizes;
  }

  // Why the graph does not take inputs of these shapes. It is empty if it does.
  std::string why_unfit(const std::vector<Shape>& shapes) const {
    const Json& inputs = signature("inputs");
    if (shapes.size() != inputs.size())
      return "it takes " + std::to_string(inputs.size()) + " inputs, not " + std::to_string(shapes.size());
    auto wrong_shape = [&](size_t at, const Json& wanted) {
      return inputs[at].at("label").dump() + " has the shape " + Json(shapes[at]).dump() + ", not " + wanted.dump();
    };
    for (size_t at = 0; at < shapes.size(); ++at)
      if (shapes[at].size() != inputs[at].at("shape").size()) return wrong_shape(at, inputs[at].at("shape"));
    const Sizes sizes = sizes_of(shapes);
    if (std::string why = why_outside_domain(sizes); !why.empty()) return why;
    for (size_t at = 0; at < shapes.size(); ++at)
      if (Shape wanted = shape_at(inputs[at], sizes); shapes[at] != wanted) return wrong_shape(at, wanted);
    return "";
  }

  // The error for a fault word. An entry of index_checks is a whole sentence, or names the operator that got an index.
  std::string describe_fault(int64_t word) const {
    std::string entry = manifest.at("index_checks").at((word & 0xffff) - 1), value = std::to_string(word >> 16);
    const std::string placeholder = "{value}";
    if (size_t at = entry.find(placeholder); at != entry.npos) return entry.replace(at, placeholder.size(), value);
    if (!entry.empty() && entry.back() == '.') return entry;
    return "the index " + value + " is out of range for " + entry;
  }

 private:
  std::string why_outside_domain(const Sizes& sizes) const {
    for (const Json& symbol : signature("domain").at("symbols")) {
      const std::string name = symbol.at("name");
      const int64_t size = sizes.at(name), low = symbol.at("low"), high = symbol.at("high");
      if (size < low || size > high)
        return name + " is " + std::to_string(size) + ", outside the compiled range " + std::to_string(low) + ".." +
               std::to_string(high);
    }
    Evaluator evaluate(sizes);
    for (const Json& condition : signature("domain").at("conditions"))
      if (!evaluate(condition.at("holds")))
        return "the sizes are " + Json(sizes).dump() + ", but the code at " + std::string(condition.at("origin")) +
               " needs " + condition.at("holds").dump();
    return "";
  }
};

// The graphs that run on this GPU: the specialised ones, and of each method's others those with the fewest archs.
inline std::vector<Graph> graphs_for(const Json& manifest, int gpu) {
  std::vector<Graph> all{Graph(0, manifest)};
  if (manifest.contains("more_graphs"))
    for (const Json& more : manifest["more_graphs"]) all.emplace_back(all.size(), more);
  const bool is_known = all[0].runs_on(gpu);
  for (const Graph& graph : all)
    if (!is_known && !graph.manifest.at("kernels").empty())
      throw std::runtime_error("the bundle was compiled for " + manifest.at("archs").dump() + ", and this GPU is sm_" +
                               std::to_string(gpu) + ". Compile it again with that in arch=");
  auto is_usable = [&](const Graph& graph) { return !is_known || graph.runs_on(gpu); };
  auto is_outdone = [&](const Graph& graph) {
    return std::any_of(all.begin(), all.end(), [&](const Graph& other) {
      return is_usable(other) && !other.is_specialised() && other.method() == graph.method() &&
             other.arch_count() < graph.arch_count();
    });
  };
  std::vector<Graph> kept;
  for (const Graph& graph : all)
    if (is_usable(graph) && (graph.is_specialised() || !is_outdone(graph))) kept.push_back(graph);
  return kept;
}

// The graph for a call: a specialised one that takes these shapes, or else the method's first that does.
inline const Graph& choose_graph(const std::vector<Graph>& graphs, const std::string& method,
                                 const std::vector<Shape>& shapes) {
  std::set<std::string> methods;
  std::vector<const Graph*> own;
  for (const Graph& graph : graphs) {
    methods.insert(graph.method());
    if (graph.method() != method) continue;
    if (!graph.manifest.value("stage", Json()).is_null())
      throw std::runtime_error(method + " reads values on the host between its graphs, which this host does not do. " +
                               "Size that code by an upper bound, or serve the bundle from Python");
    own.push_back(&graph);
  }
  if (own.empty())
    throw std::runtime_error("the bundle has the methods " + Json(methods).dump() + ", and no " + method);
  for (bool specialised : {true, false})
    for (const Graph* graph : own)
      if (graph->is_specialised() == specialised && graph->why_unfit(shapes).empty()) return *graph;
  throw std::runtime_error(method + " has no graph for these inputs: " + own[0]->why_unfit(shapes));
}

}  // namespace kernel_lens
