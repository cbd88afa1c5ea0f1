// The tile pipeline: distances, median, statistics, gradient.
#pragma once

#include "cuda/centred.cuh"
#include "cuda/gradient.cuh"
#include "cuda/median.cuh"
#include "cuda/statistics.cuh"

namespace fk::FK_PATH {

template <class T>
FK_KERNEL finish_problems(FK_ARGUMENT Workspace<T> space) {
  const Dependence& call = space.call;
  const Slice slice = space.table.slices[block()];
  const WholeBlock group;
  const double* slopes = space.slopes + slice.first_band * call.options.terms * 2;
  write_results(group, call, slice.problem, space.terms_of(slice), slopes, slice.bands());
  if (call.owner) group.each(slice.n, [&](Index i) { call.owner[slice.first_row + i] = slice.problem; });
  if (call.median_pairs && thread() < 2) {
    const Count complement = thread() < space.sides ? space.state(slice.problem, thread()).pair_complement : 0;
    call.median_pairs[2 * slice.problem + thread()] = static_cast<Index>(~complement);
  }
}

template <class T>
void solve_dependence(const Runtime& runtime, const Workspace<T>& space) {
  const Slice& total = space.table.total;
  prepare_distances(runtime, space);
  find_medians(runtime, space);
  with_kernels(space.call.options.kernel, space.sides == 1, [&](auto x, auto y) {
    constexpr Kernel kX = decltype(x)::value, kY = decltype(y)::value;
    compute_statistics<kX, kY>(runtime, space);
    for (int side = 0; side < 2; ++side) {
      launch(runtime, multiply_weights<kX, kY, T>, total.first_band * space.ways[side], space, side);
    }
    if (space.call.centred) launch(runtime, write_centred<kX, T>, total.first_tile, space);
  });
  launch(runtime, finish_problems<T>, total.problem, space);
}

template <class T>
void run_dependence(const Dependence& call, const Batch& batch, const Runtime& runtime) {
  const auto space =
      allocate(runtime, [&](Arena& arena) { return Workspace<T>(arena, call, batch, runtime.tile_budget); });
  write_table(runtime, batch, space.table);
  solve_dependence(runtime, space);
}

}  // namespace fk::FK_PATH
