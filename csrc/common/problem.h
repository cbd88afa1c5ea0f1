// What a call asks for, as plain structs. Nothing in csrc/ knows torch.
//
// Letters: P problems in a batch, n rows in one of them, N rows in all, d columns, S terms (one per scale).
// A side is one of the two inputs: 0 is x, with kernel matrix K, and 1 is y, with L.
// FK_PATH names the namespace of each build of these headers, so that no two builds share a symbol.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#ifdef __CUDACC__
#define FK_INLINE __host__ __device__ __forceinline__
#define FK_DEVICE __device__ __forceinline__
#else
#define FK_INLINE inline __attribute__((always_inline))
#define FK_DEVICE FK_INLINE
#endif

namespace fk {

using Index = std::int64_t;

constexpr int kMaxTerms = 64;  // scales travel by value, in a CUDA kernel's 4 KB of arguments

enum class Format : int { float32, float64, bfloat16, float16 };
enum class Kernel : int { rbf, imq, linear };
enum class Statistic : int { hsic, cka, mokd, ssl_hsic, variance, centred };

struct Options {
  Kernel kernel;
  Statistic statistic;
  bool unbiased;
  bool median[2];     // a side's squared bandwidth is scale · factor · (its median distance, or else its base)
  bool proportional;  // to the gradient, a median is proportional to the rows' total variance
  double base[2];
  int terms;
  double gamma;
  double scales[kMaxTerms];
};

// Arrays are contiguous. Those with no stated format are double if the inputs are, and otherwise float.
// A null output is not wanted.
struct Dependence {
  Options options;
  const void* input[2];  // (N, width), or null for a y that is labels
  Format format[2];      // of the inputs: both float64, or neither
  Index width[2];
  const Index* labels;       // (N); null for the centred kernel, which has no y
  const Index* used;         // (P): how many of each problem's rows count, or null for all. The others hold zeros
  const void* factors;       // (P, S, 2): further factors of the squared bandwidths, or null
  const void* weights;       // the cotangent of `result`, or null for ones
  void* result;              // (P), or (P, S, 3) for the variance: HSIC, variance and the scale
  void* gradient[2];         // (N, width), in `gradient_format` of the input's
  void* bandwidth_gradient;  // (P, S, 2), with respect to the logarithm of the squared bandwidth
  void* centred;             // (P, n, n), to be multiplied by `result`
  Index* owner;              // (N): each row's problem
  Index* median_pairs;       // (P, 2): i·n + j of the first pair at the side's median distance, or -1
};

// `used` is read where the rows are, so nobody has checked it.
FK_INLINE Index rows_in_use(Index used, Index room, bool unbiased) {
  const Index least = unbiased ? 4 : 2;
  return used < least ? least : used > room ? room : used;
}

enum class FitLoss { kDependence, kCentroid, kCopa };  // as _FIT_LOSSES in fastkernels/_native/ops.py

// Adadelta on a d×d projection of each problem's rows. CoPA runs Adam on two: one for rows, one for class centroids.
struct Projection {
  Dependence loss;  // x, labels, factors and options; the outputs are unused
  FitLoss fit_loss;
  bool history;
  int steps;
  double rate, weight_decay;
  void* weight;  // (P, matrices, d, d), or (P, steps + 1, matrices, d, d) with history
  void* losses;  // (P, steps), each before its update

  int matrices() const { return fit_loss == FitLoss::kCopa ? 2 : 1; }
  bool has_centroids() const { return fit_loss != FitLoss::kDependence; }
};

// Problems lie one after another, with these sizes repeated.
struct Batch {
  std::vector<Index> sizes;
  Index repeats;

  Index count() const { return repeats * static_cast<Index>(sizes.size()); }
  Index size(Index problem) const { return sizes[problem % sizes.size()]; }
};

// A batch of matrices in the workspace or in one of the call's arrays. Strides count elements.
struct Strided {
  const void* data;
  Index batch_stride, row_stride, column_stride;

  Strided transposed() const { return {data, batch_stride, column_stride, row_stride}; }
};

// out = a·b, for `count` matrices of (rows, depth) and (depth, columns) in `format`. Halves give a float `out`.
struct Product {
  Format format;
  Index count, rows, columns, depth;
  Strided a, b, out;
};

// What the caller lends to a call.
struct Runtime {
  Index tile_budget;  // bytes of distance tiles to keep; beyond it they are recomputed
  std::function<void*(std::size_t)> allocate;

  // CPU
  int threads;
  std::function<bool()> interrupted;  // asked now and then, on the caller's thread; true abandons the call

  // CUDA
  int device;
  void* stream;
  std::function<void(const Product&)> multiply;  // queues a product on the stream, through the caller's library
  double library_work;                           // multiply-adds from which a product goes there
  bool tensor_cores;                             // the library multiplies bfloat16 on them, into float
  bool tf32;                                     // the caller allows float products to keep only 11 significant bits
};

}  // namespace fk
