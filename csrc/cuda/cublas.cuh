// Large products, by the one function of cuBLAS whose address the caller lends. Nothing links to that library.
#pragma once

#include "cuda/halves.cuh"

namespace fk::FK_PATH {

// cublasGemmStridedBatchedEx, with its enumerations as the ints that they are.
using Gemm = int (*)(void* handle, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha,
                     const void* a, int a_type, int lda, long long a_step, const void* b, int b_type, int ldb,
                     long long b_step, const void* beta, void* c, int c_type, int ldc, long long c_step, int count,
                     int compute_type, int algorithm);

template <class T>
constexpr int kCublasType = std::is_same_v<T, Float16>  ? 2
                            : std::is_same_v<T, double> ? 1
                                                        : 0;  // cudaDataType
template <class T>
constexpr int kCublasComputeType = std::is_same_v<T, double> ? 70 : 68;
constexpr int kCublasDefaultAlgorithm = -1;

// A batch of row-major matrices, each `step` elements after the last.
template <class Element>
struct Matrices {
  Element* data;
  Index stride, step;
  bool is_transposed = false;

  Matrices transposed() const { return {data, stride, step, !is_transposed}; }
  Matrices moved(Index elements) const { return {data + elements, stride, step, is_transposed}; }
  // From this column on, or this row on, of the matrices as they are multiplied.
  Matrices from_column(Index column) const { return moved(is_transposed ? column * stride : column); }
  Matrices from_row(Index row) const { return moved(is_transposed ? row : row * stride); }
};

struct CublasError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct ProductShape {
  Index count, rows, columns, depth;
};

// Queues out = a·b, or with `adds` out += a·b. cuBLAS is column-major, so it is asked for outᵀ = bᵀaᵀ.
template <class Element, class T>
void multiply(const Runtime& runtime, ProductShape shape, Matrices<const Element> a, Matrices<const Element> b,
              Matrices<T> out, bool adds = false) {
  const auto narrowed = [](Index size) {
    if (size > INT32_MAX) throw std::invalid_argument("a side of a product is 2^31 or longer, which cuBLAS can't take");
    return static_cast<int>(size);
  };
  const T one = 1, kept = adds;
  const int status = reinterpret_cast<Gemm>(runtime.cublas_gemm)(
      runtime.cublas_handle, b.is_transposed, a.is_transposed, narrowed(shape.columns), narrowed(shape.rows),
      narrowed(shape.depth), &one, b.data, kCublasType<Element>, narrowed(b.stride), b.step, a.data,
      kCublasType<Element>, narrowed(a.stride), a.step, &kept, out.data, kCublasType<T>, narrowed(out.stride), out.step,
      narrowed(shape.count), kCublasComputeType<T>, kCublasDefaultAlgorithm);
  if (status != 0) throw CublasError("cuBLAS: a product failed with status " + std::to_string(status));
}

// Tensor cores round their sums towards zero, by about 2⁻²⁵ for each 16 terms. So a long sum is cut into several of
// `most_depth`, which are added in float. The first also takes the `small_terms`, which lose nothing that matters.
template <class Element, class T>
void multiply_in_chunks(const Runtime& runtime, ProductShape shape, Matrices<const Element> a,
                        Matrices<const Element> b, Matrices<T> out, bool adds, Index most_depth,
                        Index small_terms = 0) {
  for (Index begin = 0, end = small_terms; begin < shape.depth; begin = end) {
    end = lesser(shape.depth, end + most_depth);
    multiply(runtime, {shape.count, shape.rows, shape.columns, end - begin}, a.from_column(begin), b.from_row(begin),
             out, adds || begin > 0);
  }
}

// Whether the lent function gives what we do for a batch of small whole numbers, which is exact. It waits for the GPU.
inline bool multiplies_rightly(const Runtime& runtime) {
  constexpr int count = 2, rows = 16, columns = 24, depth = 32;
  struct Arrays {
    Float16 a[count][rows][depth], b[count][columns][depth];
    float out[count][rows][columns];
  } ours{}, theirs;
  for (int at = 0; at < count; ++at) {
    for (int k = 0; k < depth; ++k) {
      for (int i = 0; i < rows; ++i) ours.a[at][i][k] = nearest_float16((at + 3 * i + k * k) % 17 * 64.0f);
      for (int j = 0; j < columns; ++j) ours.b[at][j][k] = nearest_float16((2 * at + j * j + 5 * k) % 29 - 9.0f);
    }
  }
  const auto stream = static_cast<cudaStream_t>(runtime.stream);
  auto* device = static_cast<Arrays*>(runtime.allocate(sizeof(Arrays)));
  check(cudaMemcpyAsync(device, &ours, sizeof ours, cudaMemcpyHostToDevice, stream));
  multiply(runtime, {count, rows, columns, depth}, Matrices<const Float16>{device->a[0][0], depth, rows * depth},
           Matrices<const Float16>{device->b[0][0], depth, columns * depth}.transposed(),
           Matrices<float>{device->out[0][0], columns, rows * columns});
  check(cudaMemcpyAsync(&theirs, device, sizeof theirs, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  for (int entry = 0; entry < count * rows * columns; ++entry) {
    const int at = entry / (rows * columns), i = entry / columns % rows, j = entry % columns;
    float sum = 0;
    for (int k = 0; k < depth; ++k) sum += widened(ours.a[at][i][k]) * widened(ours.b[at][j][k]);
    if (sum != theirs.out[at][i][j]) return false;
  }
  return true;
}

}  // namespace fk::FK_PATH
