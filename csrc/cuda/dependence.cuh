// The tile pipeline: norms, distances, median, statistics, weights, gradient. The host only queues it, and never waits.
#pragma once

#include "cuda/centred.cuh"
#include "cuda/gradient.cuh"
#include "cuda/median.cuh"
#include "cuda/neighbours.cuh"
#include "cuda/norms.cuh"
#include "cuda/statistics.cuh"
#include "cuda/tiles.cuh"
#include "cuda/vectors.cuh"
#include "cuda/weights.cuh"

namespace fk::FK_PATH {

// Leaves each problem's terms, and its tiles if they are kept.
template <class T>
void prepare_terms(const Runtime& runtime, const Workspace<T>& space, const Group& group) {
  const bool median = space.has_median(0) || space.has_median(1);
  write_table(runtime, group.batch, space.table, space.cleared, {space.call.used, space.call.options.unbiased});
  prepare_sides(runtime, space);
  if (median && !space.keeps) {
    launch(runtime, bracket_medians<T>, blocks_of(space.samples, kWarps) * space.sides, space);
  }
  if (median || space.keeps) {
    for (const Panel& panel : group.panels()) store_tiles(runtime, space, panel, median);
  }
  if (median) return finish_medians(runtime, space, group.whole());
  launch(runtime, make_terms<T>, space.table.total.problem, space);
}

// body(a panel whose tiles are stored), until the whole triangle has been seen.
template <class T, class Body>
void each_stored_panel(const Runtime& runtime, const Workspace<T>& space, const Group& group, Body body) {
  if (space.keeps) return body(group.whole());
  for (const Panel& panel : group.panels()) store_tiles(runtime, space, panel, false), body(panel);
}

template <class T>
void find_neighbours(const Runtime& runtime, const Workspace<T>& space, const Group& group) {
  for (const NeighbourPass pass : {NeighbourPass::nearest, NeighbourPass::inside}) {
    if (pass == NeighbourPass::inside && !space.call.neighbours.split) return;
    each_stored_panel(runtime, space, group, [&](const Panel& panel) {
      launch(runtime, meet_neighbours<T>, blocks_of(space.table.total.first_row - panel.first_row(), kThreads), space,
             panel, pass);
    });
  }
}

template <Kernel kX, Kernel kY, class T>
void solve_terms(const Runtime& runtime, const Workspace<T>& space, const Group& group) {
  const Dependence& call = space.call;
  const auto each_stored = [&](auto body) { each_stored_panel(runtime, space, group, body); };

  each_stored([&](const Panel& panel) {
    if (call.median_pairs) launch(runtime, find_median_pair<true, T>, panel.tiles * space.sides, space, panel);
    sum_panel<Pass::statistics, kX, kY>(runtime, space, panel);
  });
  if (call.options.statistic == Statistic::variance) {
    each_stored([&](const Panel& panel) { sum_panel<Pass::variance, kX, kY>(runtime, space, panel); });
    if (wants_gradient(call)) {
      each_stored([&](const Panel& panel) { sum_panel<Pass::offsets, kX, kY>(runtime, space, panel); });
    }
  }
  if (call.centred) {
    each_stored([&](const Panel& panel) { launch(runtime, write_centred<kX, T>, panel.tiles, space, panel); });
  }
  if (multiplies_vectors(call)) each_stored([&](const Panel& panel) { multiply_panel<kX, kY>(runtime, space, panel); });
  if (wants_gradient(call)) {
    each_stored([&](const Panel& stored) {
      launch(runtime, write_weights<kX, kY, T>, stored.tiles, space, stored);
      step_gradients(runtime, space, stored, {true, stored.first_band > 0, space.keeps});
    });
    if (!space.keeps) step_gradients(runtime, space, group.whole(), {false, true, true});
  }
  if (!call.gradient[0] && !call.gradient[1]) launch(runtime, finish_problems<T>, space.table.total.problem, space);
}

// A batch's groups, laid out in one piece of memory that each uses in turn.
template <class T>
class Pipeline {
 public:
  Pipeline(Arena& arena, const Dependence& call, const Batch& batch, const Runtime& runtime)
      : call_(call), groups_(plan_groups(call, batch, runtime)) {
    Index bytes = 0;
    for (const Group& group : groups_) {
      Arena measure;
      Workspace<T>(measure, call, group, runtime);
      bytes = greater(bytes, measure.bytes());
    }
    memory_ = arena.take<char>(bytes);
  }

  void run(const Runtime& runtime) const {
    for (const Group& group : groups_) {
      Arena arena(memory_);
      const Workspace<T> space(arena, call_, group, runtime);
      prepare_terms(runtime, space, group);
      if (call_.options.statistic == Statistic::neighbours) return find_neighbours(runtime, space, group);
      with_kernels<T>(call_.options.kernel, space.sides == 1, [&](auto x, auto y) {
        solve_terms<decltype(x)::value, decltype(y)::value>(runtime, space, group);
      });
    }
  }

 private:
  Dependence call_;
  std::vector<Group> groups_;
  char* memory_;
};

template <class T>
void run_dependence(const Dependence& call, const Batch& batch, const Runtime& runtime) {
  allocate(runtime, [&](Arena& arena) { return Pipeline<T>(arena, call, batch, runtime); }).run(runtime);
}

}  // namespace fk::FK_PATH
