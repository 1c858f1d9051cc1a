// A node that multiplies two float16 matrices, or two equally long stacks of them. It has the interface of `Node`.
// TensorRT 8.6 may add such a product in float16, and cannot be told otherwise.
#pragma once

#include "kl_cublas.h"
#include "kl_trt_node.h"

namespace kl::trt {

inline bool has_cublas(Error& error) {
  const char* chosen = getenv("KERNEL_LENS_TRT_CUBLAS");
  if (chosen && strcmp(chosen, "0") == 0) return error.fail("it needs cuBLAS, and KERNEL_LENS_TRT_CUBLAS is 0");
  return cublas::library.open(error);
}

struct ProductNode {
  static constexpr PluginField kNames[] = {{"node", nullptr, kCharField, 0}, {"transposed", nullptr, kCharField, 0}};
  static constexpr PluginFieldCollection fields = {2, kNames};
  static constexpr Int kWorkspaceBytes = 32 << 20, kAlignment = 256;

  bool for_builder = false;
  struct {
    char node[256], transposed[3];  // A '1' for each operand that is stored transposed.
  } attributes{};

  const char* op_type() const { return "KernelLensProduct"; }
  int input_count() const { return 2; }
  int output_count() const { return 1; }
  bool has_arity(int inputs, int outputs) const { return inputs == input_count() && outputs == output_count(); }
  int output_type(int) const { return kHalf; }
  template <class Desc> bool is_open(const Desc*) const { return false; }
  template <class Largest> size_t workspace(Largest) const { return kWorkspaceBytes + kAlignment; }
  template <class Desc> bool accepts(int, const Desc& desc) const { return desc.type == kHalf && desc.format == kLinear; }

  void read(const char* name, const PluginFieldCollection* given) {
    read_text(given, "node", name, attributes.node);
    read_text(given, "transposed", "", attributes.transposed);
  }

  template <class Builder> bool output_dims(int, const DimsExprs* in, Builder&, DimsExprs& out) const {
    int rank = in[0].nbDims;
    if (!ranks_fit(rank, in[1].nbDims)) return refuse("its operands are not both matrices, or both stacks of them");
    out = in[0];
    out.d[rank - 2] = in[0].d[rank - 2 + flipped(0)];
    out.d[rank - 1] = in[1].d[rank - 1 - flipped(1)];
    return true;
  }

  template <class Desc>
  bool enqueue(const Desc* in, const Desc* out, const void* const* inputs, void* const* outputs, void* workspace,
               void* stream) const {
    if (for_builder && build_is_dry()) return true;
    if (!is_consistent(in[0], in[1], *out) || !workspace)
      return refuse("TensorRT gave it other types, formats or shapes than it was made for, or no workspace");
    cublas::Matrices left = matrices(in[0], inputs[0], flipped(0)), right = matrices(in[1], inputs[1], flipped(1));
    cublas::Matrices result = matrices(*out, outputs[0], false);
    if (!count(*out) || !result.rows || !result.columns) return true;
    void* aligned = reinterpret_cast<void*>((uint64_t(workspace) + kAlignment - 1) & -kAlignment);
    Error error;
    if (!has_cublas(error)) return refuse(error.text);
    return cublas::Product().run(count(*out), left, right, result, aligned, kWorkspaceBytes, stream, error) ||
           refuse(error.text);
  }

  bool refuse(const char* why) const {
    Error error;
    error.fail("kernel-lens: matrix product %s: %.700s.", attributes.node, why);
    return report(error);
  }

 private:
  bool flipped(int operand) const { return attributes.transposed[operand] == '1'; }
  static bool ranks_fit(int left, int right) { return left == right && (left == 2 || left == 3); }
  template <class Desc> static int32_t count(const Desc& desc) { return desc.dims.nbDims == 3 ? desc.dims.d[0] : 1; }

  // Axis 0 is that of the rows.
  template <class Desc> static Int size(const Desc& desc, int axis) { return desc.dims.d[desc.dims.nbDims - 2 + axis]; }

  template <class Desc> static cublas::Matrices matrices(const Desc& desc, const void* data, bool transposed) {
    return {data, size(desc, 0), size(desc, 1), transposed};
  }

  template <class Desc> bool is_consistent(const Desc& left, const Desc& right, const Desc& out) const {
    if (!ranks_fit(left.dims.nbDims, right.dims.nbDims) || out.dims.nbDims != left.dims.nbDims) return false;
    Int inner = size(left, !flipped(0));
    return accepts(0, left) && accepts(1, right) && accepts(2, out) && count(left) == count(out) &&
           count(right) == count(out) && inner > 0 && inner == size(right, flipped(1)) &&
           size(out, 0) == size(left, flipped(0)) && size(out, 1) == size(right, !flipped(1));
  }
};

}  // namespace kl::trt

// Whether engines with products can run in this process.
KL_EXPORT int kl_trt_has_cublas() {
  kl::Error error;
  return kl::trt::has_cublas(error);
}
