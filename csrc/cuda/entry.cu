// Every CUDA kernel is instantiated here. The tests also compile this file with the host compiler.
//
// Each entry selects its device and leaves it selected. Selecting the caller's again would make a context there, of
// several hundred megabytes, so that is left to torch, which knows whether one exists.
#include "cuda/linear.cuh"
#include "cuda/projection.cuh"
// This one needs the device's stages.
#include "common/entries.h"

namespace fk::FK_PATH {

static void dependence(const Dependence& call, const Batch& batch, const Runtime& runtime) {
  check(cudaSetDevice(runtime.device));
  with_real(call.format[0], [&](auto zero) {
    using T = decltype(zero);
    (takes_feature_space(call, batch, runtime) ? run_linear<T> : run_dependence<T>)(call, batch, runtime);
  });
}

static void projection(const Projection& call, const Batch& batch, const Runtime& runtime) {
  check(cudaSetDevice(runtime.device));
  with_real(call.loss.format[0], [&](auto zero) { run_projection<decltype(zero)>(call, batch, runtime); });
}

extern const fk::Entries entries{dependence, projection, choose_tokens, pool_tokens, draw_resamples};

// Throws if the driver is too old for this runtime, or if the build has no code for the GPU.
void probe(int device) {
  check(cudaSetDevice(device));
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, start_batch));
}

bool check_cublas(const Runtime& runtime) {
  check(cudaSetDevice(runtime.device));
  try {
    return multiplies_rightly(runtime);
  } catch (const CublasError&) {
    return false;
  }
}

}  // namespace fk::FK_PATH
