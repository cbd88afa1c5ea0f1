// The CUDA module.
#include "common/bindings.h"

FK_DECLARE_ENTRIES(gpu)

namespace fk::gpu {
void probe(int device);
}

PYBIND11_MODULE(_fastkernels_cuda, module) {
  module.attr("ARCHITECTURES") = FK_ARCHITECTURES;
  module.attr("TOOLKIT") = FK_TOOLKIT;
  module.def("probe", fk::gpu::probe);
  fk::define_operations(module,
                        [](const fk::Fields&) { return fk::Entries{fk::gpu::dependence, fk::gpu::projection}; });
}
