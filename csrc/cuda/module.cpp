// The CUDA module.
#include "common/bindings.h"

FK_DECLARE_ENTRIES(gpu)

namespace fk::gpu {
void probe(int device);
bool check_cublas(const Runtime& runtime);
}  // namespace fk::gpu

PYBIND11_MODULE(_fastkernels_cuda, module) {
  using namespace fk;
  module.attr("ARCHITECTURES") = FK_ARCHITECTURES;
  module.attr("TOOLKIT") = FK_TOOLKIT;
  module.def("probe", gpu::probe);
  define_operations(module)
      .def(py::init([](py::object host, Index tile_budget, int device, Address stream, Address cublas_handle,
                       Address cublas_gemm, double library_work, bool tf32) {
             Machine machine{&gpu::entries, {}, host};
             Runtime& runtime = machine.runtime;
             runtime.tile_budget = tile_budget, runtime.device = device, runtime.stream = at(stream);
             runtime.cublas_handle = at(cublas_handle), runtime.cublas_gemm = at(cublas_gemm);
             runtime.library_work = library_work, runtime.tf32 = tf32;
             return machine;
           }),
           py::kw_only(), "host"_a, "tile_budget"_a, "device"_a, "stream"_a, "cublas_handle"_a, "cublas_gemm"_a,
           "library_work"_a, "tf32"_a)
      .def("check_cublas", [](const Machine& machine) {
        bool is_right = false;
        machine.run([&](const Runtime& runtime) { is_right = gpu::check_cublas(runtime); });
        return is_right;
      });
}
