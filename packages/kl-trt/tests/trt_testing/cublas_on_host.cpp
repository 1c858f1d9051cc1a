// Stands in for libcublasLt on the reference driver. It follows the documented column-major product.
#include <stdint.h>
#include <string.h>

struct Layout {
  int type;
  int64_t rows, columns, leading, stride = 0;
  int32_t count = 1;
};

struct Operation {
  int32_t transposed[2] = {};
};

constexpr int kHalf = 2, kBFloat = 14;

static uint16_t* at(const void* data, const Layout& layout, int batch, int64_t row, int64_t column, bool transposed) {
  int64_t place = transposed ? column + row * layout.leading : row + column * layout.leading;
  return (uint16_t*)data + batch * layout.stride + place;
}

static float load(const uint16_t* place, int type) {
  if (type == kHalf) return *(const _Float16*)place;
  uint32_t bits = uint32_t(*place) << 16;
  float value;
  return memcpy(&value, &bits, 4), value;
}

static void store(uint16_t* place, int type, float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  if (type == kHalf)
    *(_Float16*)place = value;
  else
    *place = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

extern "C" {
int cublasLtCreate(void** handle) { return *handle = handle, 0; }
int cublasLtMatmulPreferenceCreate(void** made) { return *made = made, 0; }
int cublasLtMatmulPreferenceSetAttribute() { return 0; }
int cublasLtMatmulPreferenceDestroy() { return 0; }
int cublasLtMatmulDescCreate(Operation** made, int compute, int scale) {
  return *made = new Operation, compute != 68 || scale != 0;
}
int cublasLtMatmulDescSetAttribute(Operation* operation, int which, const void* value, size_t size) {
  return (which != 3 && which != 4) || size != 4 || !memcpy(&operation->transposed[which - 3], value, size);
}
int cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, 0; }
int cublasLtMatrixLayoutCreate(Layout** made, int type, int64_t rows, int64_t columns, int64_t leading) {
  return *made = new Layout{type, rows, columns, leading}, (type != kHalf && type != kBFloat) || leading < rows;
}
int cublasLtMatrixLayoutSetAttribute(Layout* layout, int which, const void* value, size_t size) {
  if (which == 5 && size == 4) return !memcpy(&layout->count, value, size);
  return which != 6 || size != 8 || !memcpy(&layout->stride, value, size);
}
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}

int cublasLtMatmul(void*, Operation* operation, const float* alpha, const void* a, Layout* of_a, const void* b,
                   Layout* of_b, const float* beta, const void*, Layout*, void* d, Layout* of_d, const void*,
                   void* workspace, size_t workspace_bytes, void*) {
  auto [flip_a, flip_b] = operation->transposed;
  int64_t inner = flip_a ? of_a->rows : of_a->columns;
  if (inner != (flip_b ? of_b->columns : of_b->rows) || *beta != 0 || uintptr_t(workspace) % 256) return 7;
  ((char*)workspace)[workspace_bytes - 1] = 0;
  for (int batch = 0; batch < of_d->count; ++batch)
    for (int64_t row = 0; row < of_d->rows; ++row)
      for (int64_t column = 0; column < of_d->columns; ++column) {
        float sum = 0;
        for (int64_t k = 0; k < inner; ++k)
          sum += load(at(a, *of_a, batch, row, k, flip_a), of_a->type) *
                 load(at(b, *of_b, batch, k, column, flip_b), of_b->type);
        store(at(d, *of_d, batch, row, column, false), of_d->type, *alpha * sum);
      }
  return 0;
}
}
