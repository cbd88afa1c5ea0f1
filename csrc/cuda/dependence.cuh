// The tile pipeline: operands, distances, medians, sums, statistics, weights, gradient. The host only queues it, and
// never waits.
#pragma once

#include "cuda/centred.cuh"
#include "cuda/gradient.cuh"
#include "cuda/library_forms.cuh"
#include "cuda/mending.cuh"
#include "cuda/neighbours.cuh"

namespace fk::FK_PATH {

template <class T>
class GroupRun {
 public:
  GroupRun(const Runtime& runtime, const Workspace<T>& space, const Group& group)
      : runtime_(runtime), space_(space), group_(group), call_(space.call) {}

  void run() const {
    write_table(runtime_, group_.batch, space_.table, space_.cleared);
    if (space_.placed.table)
      write_placements(runtime_, group_.call, space_.placed, space_.problems, group_.origin.room, space_.table.slices);
    prepare_sides(runtime_, space_);
    if (space_.keeps) multiply_tiles(runtime_, space_, space_.whole());
    group_.each_slab([&](Slab slab) { take_norms(runtime_, space_, slab); });
    bracket(runtime_, space_);  // first, since the bandwidth decides which pairs are mended
    if (space_.keeps) mend_tiles(runtime_, space_, space_.whole());
    if (call_.options.statistic == Statistic::neighbours) return find_neighbours();
    find_terms();
    find_statistics();
    if (call_.centred)
      pass([&](Slab slab) { launch(runtime_, write_centred<T>, space_.tile_grid(slab), space_, slab); });
    if (multiplies_vectors(call_)) pass([&](Slab slab) { multiply_vectors_in(slab); });
    if (call_.gradient[0] || call_.gradient[1]) find_gradients();
  }

 private:
  const Runtime& runtime_;
  const Workspace<T>& space_;
  const Group& group_;
  const Dependence& call_;

  // body(a slab whose tiles are in memory), until the whole cover has been seen.
  template <class Body>
  void pass(Body body) const {
    group_.each_slab([&](Slab slab) {
      if (!space_.keeps) multiply_tiles(runtime_, space_, slab), mend_tiles(runtime_, space_, slab);
      body(slab);
    });
  }

  void multiply_vectors_in(Slab slab) const {
    if constexpr (std::is_same_v<T, float>) {
      if (space_.has_library_forms()) return multiply_forms(runtime_, space_, slab);
    }
    multiply_slab(runtime_, space_, slab);
  }

  void find_neighbours() const {
    const auto meet = [&](NeighbourPass kind) {
      pass([&](Slab slab) {
        launch(runtime_, meet_neighbours<T>, blocks_of(space_.table.total.first_row, kMeetingRows), space_, slab, kind);
      });
    };
    meet(NeighbourPass::nearest);
    if (call_.neighbours.split) meet(NeighbourPass::inside);
  }

  void find_terms() const {
    const SideRange sides = sides_with_medians(space_);
    if (sides.count && space_.samples) {
      pass([&](Slab slab) {
        launch(runtime_, count_distances<T>, space_.tile_grid(slab, sides.count), space_, slab, sides);
      });
    }
    settle_terms(runtime_, space_);
  }

  void find_statistics() const {
    const SideRange sides = sides_with_medians(space_);
    const bool variance = call_.options.statistic == Statistic::variance;
    pass([&](Slab slab) {
      if (call_.median_pairs)
        launch(runtime_, find_median_pairs<T>, space_.tile_grid(slab, sides.count), space_, slab, sides);
      sum_slab(runtime_, space_, slab, Pass::statistics, !variance);
    });
    if (!variance) return;
    pass([&](Slab slab) { sum_slab(runtime_, space_, slab, Pass::variance, !wants_gradient(call_)); });
    if (wants_gradient(call_)) pass([&](Slab slab) { sum_slab(runtime_, space_, slab, Pass::offsets, true); });
  }

  void find_gradients() const {
    pass([&](Slab slab) {
      for (int side = 0; side < 2; ++side) {
        if (call_.gradient[side]) pull_slab(runtime_, space_, slab, side);
      }
    });
    for (int side = 0; side < 2; ++side) {
      if (call_.gradient[side]) write_gradient(runtime_, space_, side);
    }
  }
};

// A batch's groups, laid out in one piece of memory that each uses in turn.
template <class T>
class Pipeline {
 public:
  Pipeline(Arena& arena, const Dependence& call, const Batch& batch, const Runtime& runtime)
      : groups_(Planner(call, runtime).groups(batch)) {
    Index bytes = 0;
    for (const Group& group : groups_) {
      Arena measure;
      Workspace<T>(measure, group, runtime);
      bytes = greater(bytes, measure.bytes());
    }
    memory_ = arena.take<char>(bytes);
  }

  void run(const Runtime& runtime) const {
    for (const Group& group : groups_) {
      Arena arena(memory_);
      GroupRun<T>(runtime, Workspace<T>(arena, group, runtime), group).run();
    }
  }

 private:
  std::vector<Group> groups_;
  char* memory_;
};

template <class T>
void run_dependence(const Dependence& call, const Batch& batch, const Runtime& runtime) {
  allocate(runtime, [&](Arena& arena) { return Pipeline<T>(arena, call, batch, runtime); }).run(runtime);
}

}  // namespace fk::FK_PATH
