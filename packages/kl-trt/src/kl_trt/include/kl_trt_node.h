// All that a plugin does, whichever interface presents it. Include it after the generated tables.
#pragma once

#include "kl_runtime.h"
#include "kl_trt_bridge.h"
#include "kl_trt_product.h"

extern "C" void __cxa_pure_virtual() { abort(); }

namespace kl::trt {

constexpr char kVersion[] = "1";
constexpr Int kWorkspaceAlignment = 256;

// The node's attributes, as text. `aliased` has a '1' for each output that may overwrite its input.
// `held` has an entry and a comma for each port. The entry is empty, unless the port only stands in for a tensor that
// the host holds. It is then that tensor's position among the graph's inputs.
struct Attributes {
  char node[256], aliased[kMaxBuffers + 1], held[8 * kMaxBuffers + 1];
};

constexpr int kFieldCount = 3;
constexpr PluginField kFieldNames[kFieldCount] = {
    {"node", nullptr, kCharField, 0}, {"aliased", nullptr, kCharField, 0}, {"held", nullptr, kCharField, 0}};
constexpr PluginFieldCollection kFields = {kFieldCount, kFieldNames};

// What the host has said for the run that this thread is queueing: see kl_trt_hold.
struct HeldTensors {
  void* const* addresses;
  int count;
  int* writes;
};

inline __thread HeldTensors held_tensors;
inline __thread Error last_failure;
inline int dry_builds;

// Keeps an error for kl_trt_take_failure, prints it, and returns false.
// TensorRT learns only that a call failed, and its logger has no stable ABI. So the reason goes to stderr.
inline bool report(const Error& error) {
  last_failure = error;
  fprintf(stderr, "%s\n", error.text);
  return false;
}

// Whether the builder's plugins must launch nothing. The builder times layers on arbitrary data, and a kernel that
// indexes or waits by its data would fault or hang.
inline bool build_is_dry() {
  const char* chosen = getenv("KERNEL_LENS_TRT_DRY_BUILD");
  return acquire(dry_builds) > 0 || (chosen && strcmp(chosen, "1") == 0);
}

template <size_t kSize>
void read_text(const PluginFieldCollection* given, const char* name, const char* otherwise, char (&text)[kSize]) {
  snprintf(text, kSize, "%s", otherwise ? otherwise : "");
  for (int i = 0; given && i < given->nbFields; ++i) {
    const PluginField& field = given->fields[i];
    if (field.name && field.data && field.type == kCharField && field.length >= 0 && !strcmp(field.name, name))
      snprintf(text, kSize, "%.*s", field.length, static_cast<const char*>(field.data));
  }
}

// One node of a network: its layer and its attributes. The plugins of both interfaces forward their calls to it.
struct Node {
  const Layer* layer;
  bool for_builder = false;
  Attributes attributes{};

  const Op& op() const { return *layer->ports; }
  const char* op_type() const { return op().op_type; }
  int output_count() const { return op().output_count; }
  int input_count() const { return op().input_count; }
  bool has_arity(int inputs, int outputs) const { return inputs == input_count() && outputs == output_count(); }
  int output_type(int position) const { return layer->types[input_count() + position]; }

  // The input whose memory an output may share, or -1.
  int aliased_input(int position) const {
    bool aliased = position >= 0 && position < output_count() && attributes.aliased[position] == '1';
    return aliased && layer->kernel ? layer->kernel->output(position).reads : -1;
  }

  void read(const char* name, const PluginFieldCollection* given) {
    read_text(given, "node", name, attributes.node);
    read_text(given, "aliased", "", attributes.aliased);
    read_text(given, "held", "", attributes.held);
  }

  // Whether a size that the workspace depends on is not known yet.
  template <class Extent>
  bool is_open(const PluginTensorDesc<Extent>* in) const {
    for (int i = 0; i < op().symbol_count; ++i)
      if (in[op().symbols[i].input].dims.d[op().symbols[i].axis] < 0) return true;
    return false;
  }

  // Whether the tensor at position `at` may have this type and format. `at` counts the inputs and then the outputs.
  template <class Extent>
  bool accepts(int at, const PluginTensorDesc<Extent>& desc) const {
    return desc.type == layer->types[at] && desc.format == kLinear;
  }

  template <class Extent>
  bool output_dims(int position, const DimsExprs* inputs, IExprBuilder<Extent>& builder, DimsExprs& out) const {
    const void* made[kMaxTerms];
    for (int i = 0; i < layer->term_count; ++i) {
      const Term& term = layer->terms[i];
      if (term.op == kConstant)
        made[i] = builder.mImpl->constant(Extent(term.a));
      else if (term.op == kInputDim)
        made[i] = term.b < inputs[term.a].nbDims ? inputs[term.a].d[term.b] : nullptr;
      else
        made[i] = builder.mImpl->operation(term.op, made[term.a], made[term.b]);
      if (!made[i]) return refuse("TensorRT could not express the shapes of its outputs");
    }
    out.nbDims = op().output(position).rank;
    for (int axis = 0; axis < out.nbDims; ++axis) out.d[axis] = made[layer->dims[position][axis]];
    return true;
  }

  // The bytes of workspace that the largest run needs.
  // `largest(input, axis)` is the profile's maximum for that dimension, or negative if that is not known.
  template <class Largest>
  size_t workspace(Largest largest) const {
    Math m;
    Int sizes[kMaxSymbols];
    for (int i = 0; i < op().symbol_count; ++i) {
      const Symbol& symbol = op().symbols[i];
      Int dim = largest(symbol.input, symbol.axis);
      Int size = dim < 0 ? symbol.high : m.floordiv(dim - symbol.offset, symbol.scale);
      sizes[i] = Math::min(Math::max(size, symbol.low), symbol.high);
    }
    Int bytes = layer->workspace(m, sizes);
    if (!m.fault) return size_t(bytes);
    refuse("its workspace overflows 64 bits. Lower the largest sizes");
    return size_t(1) << 62;  // No GPU has that, so the build fails.
  }

  template <class Extent>
  bool enqueue(const PluginTensorDesc<Extent>* in, const PluginTensorDesc<Extent>* out, const void* const* inputs,
               void* const* outputs, void* workspace, void* stream) const {
    if (for_builder && build_is_dry()) return true;
    Plan planned;
    Error error;
    return (check(in, out, planned, error) && run(planned, inputs, outputs, workspace, stream, error)) || report(error);
  }

  bool refuse(const char* why) const {
    Error error;
    error.fail("%s", why);
    blame(op(), nullptr, error);
    return report(error);
  }

 private:
  template <class Extent>
  static Shape shape_of(const Dims<Extent>& dims) {
    Shape shape{dims.nbDims, {}};
    for (int axis = 0; axis < dims.nbDims && axis < kMaxRank; ++axis) shape.dims[axis] = dims.d[axis];
    return shape;
  }

  template <class Extent>
  bool check(const PluginTensorDesc<Extent>* in, const PluginTensorDesc<Extent>* out, Plan& planned,
             Error& error) const {
    Shape shapes[kMaxBuffers];
    for (int i = 0; i < input_count(); ++i) shapes[i] = shape_of(in[i].dims);
    if (!plan(op(), shapes, planned, error)) return false;
    for (int i = 0; i < op().buffer_count; ++i) {
      const Buffer& port = op().buffers[i];
      const PluginTensorDesc<Extent>& desc = i < input_count() ? in[i] : out[i - input_count()];
      Shape given = shape_of(desc.dims);
      if (accepts(i, desc) && given.rank == port.rank && check_input(port, planned.shapes[i], given, error)) continue;
      error.fail("TensorRT gave %s another type, format or shape than it was compiled for", port.name);
      return blame(op(), planned.sizes, error);
    }
    return true;
  }

  // Narrows the bridged inputs to bytes, does the work, and widens the bridged outputs to int32.
  // The workspace holds the bytes of each bridged port, and then what the work itself needs.
  bool run(const Plan& planned, const void* const* inputs, void* const* outputs, void* workspace, void* stream,
           Error& error) const {
    auto aligned = [](uint64_t address) { return (address + kWorkspaceAlignment - 1) & -kWorkspaceAlignment; };
    auto blamed = [&] { return blame(op(), planned.sizes, error); };
    void* places[kMaxBuffers];
    uint64_t next = aligned(uint64_t(workspace));
    for (int i = 0; i < op().buffer_count; ++i) {
      int output = i - input_count();
      if (output < 0)
        places[i] = const_cast<void*>(inputs[i]);
      else
        places[i] = layer->homes[output] < 0 ? outputs[output] : places[layer->homes[output]];
      if (!workspace && (layer->product || is_bridged(op().buffers[i])))
        return error.fail("TensorRT gave it no workspace") || blamed();
      if (!is_bridged(op().buffers[i])) continue;
      places[i] = reinterpret_cast<void*>(next);
      next = aligned(next + planned.bytes[i]);
      if (output < 0 && !bridge(inputs[i], places[i], planned.bytes[i], 0, stream, error)) return blamed();
    }
    if (!place_held(planned, places, error)) return blamed();
    if (!work(planned, places, places + input_count(), reinterpret_cast<void*>(next), stream, error)) return false;
    for (int i = input_count(); i < op().buffer_count; ++i)
      if (is_bridged(op().buffers[i]) &&
          !bridge(outputs[i - input_count()], places[i], planned.bytes[i], 1, stream, error))
        return blamed();
    return true;
  }

  // Replaces the address of each stand-in by that of the host's tensor.
  bool place_held(const Plan& planned, void** places, Error& error) const {
    const char* text = attributes.held;
    for (int i = 0; *text && i < op().buffer_count; ++i, text += *text != 0) {
      if (*text == ',') continue;
      unsigned target = 0;
      while (*text && *text != ',') target = 10 * target + (*text++ - '0');
      if (target >= unsigned(held_tensors.count))
        return error.fail("the host gave no address for %s. Only kl-trt runs this engine", op().buffers[i].name);
      places[i] = held_tensors.addresses[target];
      if (i >= input_count() && planned.bytes[i]) ++*held_tensors.writes;
    }
    return true;
  }

  bool work(const Plan& ports, void* const* reads, void* const* writes, void* scratch, void* stream,
            Error& error) const {
    if (layer->kernel) {
      Plan planned;
      memcpy(planned.sizes, ports.sizes, sizeof planned.sizes);
      if (!measure(*layer->kernel, planned, error)) return blame(op(), ports.sizes, error);
      return launch(*layer->kernel, attributes.node, planned, reads, writes, scratch, stream, error);
    }
    Math m;  // These sizes are factors of the ports' own, so none overflows.
    bool done = layer->product
                    ? multiply(layer->product(m, ports.sizes), reads, *writes, scratch, stream, error)
                    : copy(*reads, *writes, Math::min(ports.bytes[0], ports.bytes[input_count()]), stream, error);
    return done || blame(op(), ports.sizes, error);
  }

  // The work of a copy. `bytes` is the smaller of the two tensors' sizes: if they differ, the larger one only ends in
  // an unused part of a word.
  static bool copy(const void* from, void* to, Int bytes, void* stream, Error& error) {
    if (!bytes || from == to) return true;
    DeviceScope scope;
    return scope.enter(stream, uint64_t(to), error) &&
           KL_CUDA(cuMemcpyDtoDAsync_v2, uint64_t(to), uint64_t(from), bytes, stream);
  }
};

// The library's plugin creators, which `make(i)` makes at the first call. Registries keep pointers to them, so they
// last as long as the process.
template <class Interface, int kCount, class Make>
Interface* const* creators(int32_t& count, Make make) {
  static bool busy;
  static Interface* all[kCount + 1];
  Lock lock(busy);
  for (count = 0; count < kCount; ++count)
    if (!all[count] && !(all[count] = make(count))) break;
  return all;
}

}  // namespace kl::trt

KL_EXPORT void setLoggerFinder(void*) {}

// Why a plugin last failed on this thread, or null. Each failure is given once.
KL_EXPORT const char* kl_trt_take_failure() {
  static __thread kl::Error taken;
  taken = kl::trt::last_failure;
  kl::trt::last_failure.text[0] = 0;
  return taken.text[0] ? taken.text : nullptr;
}

// Gives the addresses of the graph's inputs to the plugins that this thread runs, until it is called with none. Each
// launch adds to `writes` how many held tensors it writes, not counting those whose stand-ins are empty.
KL_EXPORT void kl_trt_hold(void* const* addresses, int count, int* writes) {
  kl::trt::held_tensors = {addresses, count, writes};
}

// Call it with 1 before a build, and with -1 after it. While the sum of all changes is positive, the plugins that a
// builder holds launch nothing.
KL_EXPORT void kl_trt_dry_build(int change) { __atomic_add_fetch(&kl::trt::dry_builds, change, __ATOMIC_ACQ_REL); }
