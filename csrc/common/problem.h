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

#define FK_PRAGMA(text) _Pragma(#text)
#ifdef __CUDA_ARCH__
#define FK_UNROLL(times) FK_PRAGMA(unroll times)
#else
#define FK_UNROLL(times)
#endif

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
enum class Kernel : int { rbf, imq, linear, polynomial, energy };
enum class Statistic : int { hsic, cka, mokd, ssl_hsic, variance, centred, forms, products, neighbours };

// What the stages ask of a kernel. This switch and the others on Kernel have no default, so that the compiler names
// each one that a new kernel is missing from.
struct KernelKind {
  bool of_distances;  // its tiles hold squared distances, and otherwise the Gram matrix
  bool has_bandwidth;
  bool shifts;  // its statistics don't change if every row moves alike, so the rows can be centred
};

FK_INLINE constexpr KernelKind kind_of(Kernel kernel) {
  switch (kernel) {
    case Kernel::rbf:
    case Kernel::imq: return {true, true, true};
    case Kernel::linear: return {false, false, true};
    case Kernel::polynomial: return {false, false, false};
    case Kernel::energy: return {true, false, true};
  }
  return {};
}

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

// A matrix of the caller's, and where to write what comes of it: usually its gradient, in `gradient_format`.
struct Layer {
  const void* input;
  void* output;  // or null
  Index width;
  Format format;
};

// Layers that travel by value, in a CUDA kernel's arguments.
struct LayerList {
  static constexpr int kMost = 40;  // equals MOST_LAYERS in fastkernels/_inputs/sequences.py
  Index count;
  Layer of[kMost];
};

// A matrix M of one problem, times vectors. It is zero on the diagonal.
// - For `forms` it is x's centred kernel over its norm, times the same of y's, entry by entry, if there is a y.
// - For `products` it is x's kernel less a constant.
struct Vectors {
  const void* data;  // (n, count)
  Format format;
  Index count;
  // Starts as zero. For `forms`, (⌈n / 64⌉, S, count): parts of vᵀMv. For `products`, (n, count): MV.
  void* out;
  double* sizes;  // (S). For `forms`, the norms that M was divided by, as HSIC. For `products`, what its diagonal lacks
};

// Each row's nearest others, in one problem. With a `split`, they are sought within the rows before it and within the
// rest, and a row's radius is its distance to the last of them.
struct Neighbours {
  Index count, split;
  void* distances;  // (n, count), ascending, in units of their own. They start as infinity
  Index* rows;      // (n, count). Of equally distant rows, the earlier comes first
  // (n, 2), with a split, and zero at first: the other set's rows within this row's radius, and those whose radius
  // this row is within.
  Index* inside;
};

// Arrays are contiguous. Those with no stated format are double if the inputs are, and otherwise float.
// A null output is not wanted.
struct Dependence {
  Options options;
  const void* input[2];  // (N, width), or null for a y that is labels
  Format format[2];      // of the inputs: both float64, or neither
  Index width[2];
  // (P), in the host's memory, where each problem has arrays of its own. The fields for that side are then the first's.
  const Layer* layers[2];
  const Index* labels;       // (N); null for the centred kernel, which has no y
  const bool* keep;          // (N): the rows that count, or null for all. The others are never read
  const void* factors;       // (P, S, 2): further factors of the squared bandwidths, or null
  const void* weights;       // the cotangent of `result`, or null for ones
  void* result;              // (P), or (P, S, 3) for the variance: HSIC, variance and the scale
  void* gradient[2];         // (N, width), in `gradient_format` of the input's
  void* bandwidth_gradient;  // (P, S, 2), with respect to the logarithm of the squared bandwidth
  void* centred;             // (P, n, n), to be multiplied by `result`
  Index* owner;              // (N): each row's problem
  Index* median_pairs;       // (P, 2, 2): the rows, of all N, of the first pair at each side's median distance
  Vectors vectors;
  Neighbours neighbours;

  void set_side(int side, const Layer& layer) {
    input[side] = layer.input, gradient[side] = layer.output, width[side] = layer.width, format[side] = layer.format;
  }
};

enum class FitLoss : int { dependence, centroid, copa };

// Adadelta on a d×d projection of each problem's rows. CoPA runs Adam on two: one for rows, one for class centroids.
struct Projection {
  Dependence loss;  // x, labels, factors and options; the outputs are unused
  FitLoss fit_loss;
  bool history;
  int steps;
  double rate, weight_decay;
  void* weight;  // (P, matrices, d, d), or (P, steps + 1, matrices, d, d) with history
  void* losses;  // (P, steps), each before its update

  int matrices() const { return fit_loss == FitLoss::copa ? 2 : 1; }
  bool has_centroids() const { return fit_loss != FitLoss::dependence; }
};

enum class Pool : int { tokens, mean, first, last };

// Which tokens count, in each of P pairs of layers.
struct TokenChoice {
  LayerList targets;          // each pair's y, (samples, lengths[1], width). They are read only with `outliers`
  const float* masks[2];      // (samples, length), or null for ones
  Index samples, lengths[2];  // a side without tokens has the length 0
  Pool pool;
  Index skip_first;
  double outliers;   // 0 keeps the massive tokens
  bool* flags[2];    // (P, samples, length): the tokens that make up a side's rows
  bool* keep;        // (P, rows), where a row is a token or, with another pool, a sample
  float* soundness;  // 1, or NaN where the masks' values are not what they must be
};

// Each sample's mean over its flagged tokens. A Layer's input is (samples, length, width), and its output the means.
// With `backward`, its input is the means' cotangent, and its output the tokens' gradient. Its format is the tokens'.
struct TokenMeans {
  LayerList layers;
  const bool* flags;  // (layers, samples, length)
  Index samples, length;
  bool backward;
};

// Random vectors, of which the first has this number in the seed's sequence.
struct Resamples {
  void* out;  // (n, count), in bfloat16
  Index n, count;
  Index chosen;  // each has so many ones among zeros or, if this is negative, independent signs
  std::uint64_t seed;
  Index first;
};

// Problems lie one after another, with these sizes repeated.
struct Batch {
  std::vector<Index> sizes;
  Index repeats;

  Index count() const { return repeats * static_cast<Index>(sizes.size()); }
  Index size(Index problem) const { return sizes[problem % sizes.size()]; }
};

// What the caller lends to a call.
struct Runtime {
  Index tile_budget;  // bytes of distance tiles to keep; beyond it they are recomputed
  std::function<void*(std::size_t)> allocate;

  // CPU
  int threads;
  // Asked now and then, on the caller's thread, with the share of a long reduction that is done. True abandons the
  // call.
  std::function<bool(double)> interrupted;

  // CUDA
  int device;
  void* stream;
  void* cublas_handle;  // the caller's, which is set to that stream and carries its TF32 mode
  void* cublas_gemm;    // cublasGemmStridedBatchedEx in the handle's own library, or null to use our product alone
  double library_work;  // multiply-adds from which a product goes there
  bool tf32;            // the caller allows float products to keep only 11 significant bits
};

struct Entries {
  void (*dependence)(const Dependence&, const Batch&, const Runtime&);
  void (*projection)(const Projection&, const Batch&, const Runtime&);
  void (*choose_tokens)(const TokenChoice&, const Runtime&);
  void (*pool_tokens)(const TokenMeans&, const Runtime&);
  void (*draw_resamples)(const Resamples&, const Runtime&);
};

}  // namespace fk
