// Compiled once for each instruction set, each time into the namespace FK_PATH.
#include "cpu/projection.h"

namespace fk::FK_PATH {

void dependence(const Dependence& call, const Batch& batch, const Runtime& runtime) {
  (call.format[0] == Format::float64 ? run_dependence<double> : run_dependence<float>)(call, batch, runtime);
}

void projection(const Projection& call, const Batch& batch, const Runtime& runtime) {
  (call.loss.format[0] == Format::float64 ? run_projection<double> : run_projection<float>)(call, batch, runtime);
}

}  // namespace fk::FK_PATH
