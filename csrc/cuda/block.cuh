// Launches, shared memory and reductions. Every kernel runs 256 threads in a one-dimensional grid.
//
// Every barrier is reached by the whole block, and every shuffle by the whole warp.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/formats.h"

// Lets a kernel take references into its arguments without a copy for each thread.
#define FK_ARGUMENT const __grid_constant__
// Two blocks at once allow 128 registers. Left to choose, the compiler spills a few to fit one more block.
#define FK_KERNEL __global__ void __launch_bounds__(kThreads, 2)
// Double fragments take twice the registers, so kernels that hold several run one block at a time in double.
#define FK_TILE_KERNEL(T) __global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 2 : 1)

namespace fk::FK_PATH {

constexpr int kThreads = 256, kWarp = 32, kWarps = kThreads / kWarp;
constexpr unsigned kWholeWarp = 0xffffffff;
constexpr Index kBlocksToFill = 264;  // two for each multiprocessor of a large GPU
using Count = unsigned long long;     // the 64-bit type of CUDA's atomics

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class... Parameters, class... Arguments>
void launch(const Runtime& runtime, void (*kernel)(Parameters...), Index blocks, const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4000, "a kernel takes 4 KB of arguments");
  if (blocks > INT32_MAX) throw std::invalid_argument("the batch needs more than 2^31 blocks; split it");
  if (blocks == 0) return;
  cudaLaunchConfig_t configuration{};
  configuration.gridDim = dim3(static_cast<unsigned>(blocks));
  configuration.blockDim = dim3(kThreads);
  configuration.stream = static_cast<cudaStream_t>(runtime.stream);
  check(cudaLaunchKernelEx(&configuration, kernel, arguments...));
}

#ifdef __CUDACC__  // the host emulation has its own, which poisons it for each block
template <class Storage>
FK_DEVICE Storage& shared() {
  __shared__ Storage storage;
  return storage;
}
#endif

FK_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
FK_DEVICE Index block() { return blockIdx.x; }
FK_DEVICE int lane() { return thread() % kWarp; }
FK_DEVICE int warp() { return thread() / kWarp; }

// The sum over each run of kWidth lanes, in all of them.
template <int kWidth = kWarp, class T>
FK_DEVICE T sum_lanes(T value) {
#pragma unroll
  for (int distance = kWidth / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

// The Group of common/statistics.h.
struct WholeBlock {
  struct WarpSums {
    double of[kWarps];
  };

  template <class Body>
  FK_DEVICE void each(Index count, Body body) const {
    for (Index i = thread(); i < count; i += kThreads) body(i);
  }

  FK_DEVICE double sum(double value) const {
    WarpSums& sums = shared<WarpSums>();
    value = sum_lanes(value);
    __syncthreads();  // the last call's readers are done
    if (lane() == 0) sums.of[warp()] = value;
    __syncthreads();
    double total = 0;
    for (int w = 0; w < kWarps; ++w) total += sums.of[w];
    return total;
  }

  FK_DEVICE bool leads() const { return thread() == 0; }
};

struct Arrival {
  bool is_last;
};

// Counts `done` of `total` pieces of work on a ticket that starts at zero. True in the block that completes them,
// which then sees all that the others wrote, and can finish their stage without another launch. The ticket is zero
// again afterwards.
FK_DEVICE bool arrives_last(Count& ticket, Index done, Index total) {
  Arrival& arrival = shared<Arrival>();
  __threadfence();
  __syncthreads();  // this block's writes are out, and the last call's readers are done
  if (thread() == 0) {
    arrival.is_last = atomicAdd(&ticket, static_cast<Count>(done)) + done == static_cast<Count>(total);
    if (arrival.is_last) ticket = 0;
    __threadfence();
  }
  __syncthreads();
  return arrival.is_last;
}

}  // namespace fk::FK_PATH
