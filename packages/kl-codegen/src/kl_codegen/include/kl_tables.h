// The C++ form of kl_core's KernelSpec. Generated code only fills in these tables.
#pragma once

#include <stdarg.h>
#include <stdio.h>

#include "kl_math.h"

#define KL_EXPORT extern "C" __attribute__((visibility("default")))

// Embeds a file as `name`. The assembler reads it, so a large cubin costs no compile time.
// The 64 bytes before it start with the file's name, which tells a substitute driver what it is loading.
#define KL_CUBIN(name, file)                                                                              \
  __asm__(".pushsection .rodata\n.balign 64\n.asciz \"" file "\"\n.balign 64\n" #name ": .incbin \"" file \
          "\"\n.popsection");                                                                             \
  extern "C" __attribute__((visibility("hidden"))) const char name[];

// glibc 2.29 gave pow and log2 new symbol versions. Asking for the old ones lets the library load on any glibc.
#if defined(__x86_64__)
__asm__(".symver pow,pow@GLIBC_2.2.5\n.symver log2,log2@GLIBC_2.2.5");
#elif defined(__aarch64__)
__asm__(".symver pow,pow@GLIBC_2.17\n.symver log2,log2@GLIBC_2.17");
#endif

namespace kl {

constexpr int kMaxRank = 8, kMaxSymbols = 32, kMaxBuffers = 128, kMaxParams = 512;
constexpr int kMaxTensorMaps = 32, kMaxValues = 3 + kMaxParams + 10 * kMaxTensorMaps, kMaxDevices = 64;

struct Error {
  char text[1024];

  // Always false, so that a failing function can `return error.fail(...)`.
  __attribute__((format(printf, 2, 3))) bool fail(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return false;
  }
};

union Value {
  Int i;
  double f;
};

// Expressions take the sizes `s`, in the order of an op's symbols.
using Scalar = Int (*)(Math& m, const Int* s);
using Values = void (*)(Math& m, const Int* s, Value* out);

// A dynamic size, its range, and where to read it: dimension `axis` of the node's input number `input` is
// scale * symbol + offset.
struct Symbol {
  const char* name;
  Int low, high;
  int input, axis;
  Int scale, offset;
};

struct Condition {
  Scalar holds;
  const char* text;
};

// A block of memory that the kernel uses. `reads` is its position among the node's inputs, and `writes` among the
// node's outputs. Either may be -1. A buffer that the kernel updates has both.
struct Buffer {
  const char* name;
  int onnx_type, itemsize, rank, reads, writes;
};

struct TensorMap {
  int element_type, element_bytes, swizzle, rank;
  uint32_t box[5];  // Outermost dimension first.
  bool nan_fill;
};

enum class Kind { kInteger, kHalf, kBFloat, kFloat, kDouble, kPointer, kTensorMap, kFaultWord };

struct Param {
  const char* name;
  Kind kind;
  int bytes, buffer;  // A buffer of -1 is the null pointer.
  bool aligned;
  const TensorMap* map;
};

// A cubin, and what its launch needs.
struct Binary {
  const char *image, *entry;
  int arch, threads, shared_bytes, ctas;
  bool cooperative, pdl;
  Int scratch_bytes;
  void* kernel;            // Set on first use: a CUkernel, which belongs to no context.
  uint64_t ready_devices;  // One bit for each device on which its attributes are set.
};

// One way to make the launch, which is right where `guard` holds.
// `values` gives the grid's three axes, and then one value for each parameter. A pointer's value is its offset in its
// buffer. A tensor map has more values: its offset, its shape, and its strides.
struct Variant {
  Scalar guard;
  Values values;
  const Param* params;
  int param_count;
  Binary* binary;
  const char* constants;
};

// One type of node, with all of its variants. `shapes` gives the dimensions of every buffer in turn.
// If `scratch` is not null, the node has one more output, of that many bytes.
struct Op {
  const char *name, *op_type;
  const Symbol* symbols;
  int symbol_count;
  const Condition* conditions;
  int condition_count;
  const Buffer* buffers;
  int buffer_count, input_count, output_count;
  Values shapes;
  Scalar scratch;
  const Variant* variants;
  int variant_count;

  const Buffer& input(int position) const {
    const Buffer* buffer = buffers;
    while (buffer->reads != position) ++buffer;
    return *buffer;
  }

  const Buffer& output(int position) const {
    const Buffer* buffer = buffers;
    while (buffer->writes != position) ++buffer;
    return *buffer;
  }
};

}  // namespace kl
