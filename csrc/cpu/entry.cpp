// Compiled once for each instruction set, each time into the namespace FK_PATH.
#include "cpu/linear.h"
#include "cpu/projection.h"
// This one needs the device's stages.
#include "common/entries.h"

namespace fk::FK_PATH {

static void dependence(const Dependence& call, const Batch& batch, const Runtime& runtime) {
  const Slices slices(call, batch);
  Batch kept{{}, 1};
  for (const Slice& slice : slices.all) kept.sizes.push_back(slice.n);
  with_real(call.format[0], [&](auto zero) {
    using T = decltype(zero);
    (suits_feature_space(call, kept, kLinearCosts) ? run_linear<T> : run_dependence<T>)(call, slices, runtime);
  });
}

static void projection(const Projection& call, const Batch& batch, const Runtime& runtime) {
  with_real(call.loss.format[0], [&](auto zero) { run_projection<decltype(zero)>(call, batch, runtime); });
}

extern const Entries entries{dependence, projection, choose_tokens, pool_tokens, draw_resamples};

}  // namespace fk::FK_PATH
