// The first half of a launch: from the inputs' shapes to the sizes and the outputs' shapes.
#pragma once

#include "kl_tables.h"

namespace kl {

struct Shape {
  int rank;
  Int dims[kMaxRank];
};

// The sizes and the shapes of one launch. `shapes` and `bytes` are in the order of the op's buffers.
struct Plan {
  Int sizes[kMaxSymbols];
  Shape shapes[kMaxBuffers];
  Int bytes[kMaxBuffers];
  Int scratch_bytes;
};

// Puts the kernel's name and the sizes in front of an error, and returns false. `sizes` may be null.
inline bool blame(const Op& op, const Int* sizes, Error& error) {
  Error cause = error;
  char at[256] = "";
  for (int i = 0, used = 0; sizes && i < op.symbol_count && used < int(sizeof at); ++i)
    used += snprintf(at + used, sizeof at - used, "%s%s=%ld", i ? ", " : " at ", op.symbols[i].name, sizes[i]);
  return error.fail("kernel-lens: kernel %s%s: %.700s.", op.name, at, cause.text);
}

inline bool check_domain(const Op& op, const Int* sizes, Error& error) {
  for (int i = 0; i < op.symbol_count; ++i) {
    const Symbol& symbol = op.symbols[i];
    if (sizes[i] < symbol.low || sizes[i] > symbol.high)
      return error.fail("%s is outside the compiled range %ld..%ld. Compile again with a wider range", symbol.name,
                        symbol.low, symbol.high);
  }
  for (int i = 0; i < op.condition_count; ++i) {
    Math m;
    if (!op.conditions[i].holds(m, sizes) || m.fault)
      return error.fail("%s. Compile again with these sizes as the example", op.conditions[i].text);
  }
  return true;
}

// Fills in the rest of a plan whose `sizes` are set.
inline bool measure(const Op& op, Plan& plan, Error& error) {
  Math m;
  Value dims[kMaxBuffers * kMaxRank];
  op.shapes(m, plan.sizes, dims);
  const Value* next = dims;
  for (int i = 0; i < op.buffer_count; ++i) {
    Shape& shape = plan.shapes[i];
    shape.rank = op.buffers[i].rank;
    plan.bytes[i] = op.buffers[i].itemsize;
    for (int axis = 0; axis < shape.rank; ++axis) {
      if ((shape.dims[axis] = next++->i) < 0) return error.fail("%s has a negative size", op.buffers[i].name);
      plan.bytes[i] = m.mul(plan.bytes[i], shape.dims[axis]);
    }
  }
  plan.scratch_bytes = op.scratch ? op.scratch(m, plan.sizes) : 0;
  return !m.fault || error.fail("a size overflows 64 bits or divides by zero");
}

inline bool check_input(const Buffer& buffer, const Shape& expected, const Shape& given, Error& error) {
  for (int axis = 0; axis < buffer.rank; ++axis)
    if (given.dims[axis] != expected.dims[axis])
      return error.fail("axis %d of %s is %ld, but the kernel was compiled for %ld. Check the inputs' shapes", axis,
                        buffer.name, given.dims[axis], expected.dims[axis]);
  return true;
}

// Makes the plan for a launch from `inputs`, the shapes of the node's inputs.
// It refuses shapes that the op was not compiled for.
inline bool plan(const Op& op, const Shape* inputs, Plan& plan, Error& error) {
  for (int i = 0; i < op.buffer_count; ++i) {
    const Buffer& buffer = op.buffers[i];
    if (buffer.reads >= 0 && inputs[buffer.reads].rank != buffer.rank) {
      error.fail("%s has rank %d, not %d", buffer.name, inputs[buffer.reads].rank, buffer.rank);
      return blame(op, nullptr, error);
    }
  }
  Math m;
  for (int i = 0; i < op.symbol_count; ++i) {
    const Symbol& symbol = op.symbols[i];
    plan.sizes[i] = m.floordiv(m.sub(inputs[symbol.input].dims[symbol.axis], symbol.offset), symbol.scale);
  }
  bool valid = check_domain(op, plan.sizes, error) && measure(op, plan, error);
  for (int i = 0; valid && i < op.buffer_count; ++i) {
    const Buffer& buffer = op.buffers[i];
    valid = buffer.reads < 0 || check_input(buffer, plan.shapes[i], inputs[buffer.reads], error);
  }
  return valid || blame(op, plan.sizes, error);
}

}  // namespace kl
