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

enum class Kernel : int { rbf, imq, linear };
enum class Statistic : int { hsic, cka, mokd, ssl_hsic, variance, centred };

struct Options {
  Kernel kernel;
  Statistic statistic;
  bool unbiased;
  bool median[2];  // a side's squared bandwidth is scale · factor · (its median distance, or else its base)
  double base[2];
  int terms;
  double gamma;
  double scales[kMaxTerms];
};

// Floating arrays are all float or all double, and contiguous. A null output is not wanted.
struct Dependence {
  Options options;
  const void* input[2];  // (N, width), or null for a y that is labels
  Index width[2];
  const Index* labels;       // (N); null for the centred kernel, which has no y
  const void* factors;       // (P, S, 2): further factors of the squared bandwidths, or null
  const void* weights;       // the cotangent of `result`, or null for ones
  void* result;              // (P), or (P, S, 3) for the variance: HSIC, variance and the scale
  void* gradient[2];         // (N, width)
  void* bandwidth_gradient;  // (P, S, 2), with respect to the logarithm of the squared bandwidth
  void* centred;             // (P, n, n), to be multiplied by `result`
  Index* owner;              // (N): each row's problem
  Index* median_pairs;       // (P, 2): i·n + j of the first pair at the side's median distance, or -1
};

// Adadelta on a d×d projection of each problem's rows.
struct Projection {
  Dependence loss;  // x, labels, factors and options; the outputs are unused
  bool centroid_loss;
  bool history;
  int steps;
  double rate, weight_decay;
  void* weight;  // (P, d, d), or (P, steps + 1, d, d) with history
  void* losses;  // (P, steps), each before its update
};

// Problems lie one after another, with these sizes repeated.
struct Batch {
  std::vector<Index> sizes;
  Index repeats;

  Index count() const { return repeats * static_cast<Index>(sizes.size()); }
  Index size(Index problem) const { return sizes[problem % sizes.size()]; }
};

struct Runtime {
  bool is_double;
  int threads;        // CPU
  int device;         // CUDA
  void* stream;       // CUDA
  Index tile_budget;  // bytes of distance tiles to keep; beyond it they are recomputed
  std::function<void*(std::size_t)> allocate;
};

}  // namespace fk
