// Every CUDA kernel is instantiated here. The tests also compile this file with the host compiler.
#include "cuda/projection.cuh"

namespace fk::FK_PATH {

// Selects the tensors' device, and puts the caller's back.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&saved_));
    if (saved_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (saved_ != device_) cudaSetDevice(saved_);
  }

 private:
  int device_, saved_ = 0;
};

void dependence(const Dependence& call, const Batch& batch, const Runtime& runtime) {
  const DeviceGuard guard(runtime.device);
  (runtime.is_double ? run_dependence<double> : run_dependence<float>)(call, batch, runtime);
}

void projection(const Projection& call, const Batch& batch, const Runtime& runtime) {
  const DeviceGuard guard(runtime.device);
  (runtime.is_double ? run_projection<double> : run_projection<float>)(call, batch, runtime);
}

// Throws if the driver is too old for this runtime, or if the build has no code for the card.
void probe(int device) {
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, fill_table));
}

}  // namespace fk::FK_PATH
