// The tile pipeline: operands, distances, medians, sums, statistics, weights, gradient. The host only queues it, and
// never waits.
//
// cuBLAS makes the Gram matrix and the gradient's product. Between the two, our kernels read that matrix where it was
// written: once for the median, once for the sums, and once to write W.
//
// Tiles: A block streams 128×128 entries, in float32, with 16 wide loads in flight for each thread. Small kernels
// fold the tiles' sums in float64. Each tile row meets the half of the tile columns that follow it, cyclically, so
// the whole triangle is one strided, batched product.
//
// Operands: halves take one float16 product. Float32 is split into two float16 pieces, and takes three. So do the
// linear kernel's tiles, the neighbours, the resampling tests, and the Gram product of halves at a `scale` that is a
// tensor or is under 0.1. Where torch allows TF32, the gradient takes two.
//
// cuBLAS: C++ calls the copy that torch has loaded, with torch's handle, from 2²⁶ multiply-adds in a call
// (`engine.LIBRARY_WORK`). Many heads' fits share batched products, which are split from 2³⁰ multiply-adds if the
// width is a multiple of 8. It also multiplies a test's resamples, which are drawn on the device.
//
// Feature space: the linear kernel of many rows is two products round one packing. Halves take one float16 piece
// there, and the gradient's matrix two. It needs cuBLAS.
//
// Masks and lists: each layer is read where it lies, through a list of its real rows. Tiles past those are only
// cleared. Up to 40 layers of one format share each launch.
//
// Our own product serves small problems, few very wide rows, and float64. It subtracts the rows, so tight clusters
// cost it nothing. Where tiles are few, blocks share their depth.
//
// Batches: neighbouring problems share each launch and product, all padded to the largest, until the padding would
// cost more than further launches.
//
// Near pairs are taken from the rows' difference where the bandwidth is narrow beside their norms, and always for the
// energy kernel and the neighbours. Our own product then makes that tile's part of the gradient, so such input is
// slower. Equal rows, such as repeated padding, are known by a hash, and need no product.
//
// Memory: tiles are kept up to a 16th of the GPU's memory (`engine.TILE_BUDGET`). Beyond that, the Gram matrix is
// made three times, in slabs of up to 2,048 rows. Where torch can't lend the workspace, the call takes smaller slabs.
//
// The arithmetic.
//
// Operands. Centred rows are scaled by a power of two and rounded to float16, which has three more bits than
// bfloat16. Norms come from the rounded rows. Halves are not centred in a column whose centre is small beside its
// spread, so most are not rounded at all. A split product has two float16 pieces, which keep 22 bits.
//
// Sums. Tensor cores round their sums towards zero (Fasi et al. 2021). So no Gram product sums more than 4,096
// columns in one run, or 1,024 for float32, whose norms beyond 512 columns come from the product's own diagonal, with
// the same bias.
//
// Near pairs are those under 2⁻⁷ of their norms' sum, or 2⁻⁵ in a split product. They matter only where the squared
// bandwidth is under an eighth of that sum, since otherwise the far pairs outweigh them. Pairs that one huge cell has
// pushed into float16's subnormals are recomputed too. A tile with any such pair adds `Σ W_ij (x_i − x_j)` to the
// gradient directly, in float32.
//
// The median is the middle of one of 32,768 bins over the bracket. A further pass runs where the bracket missed,
// where that bin has over 128 floats, or fewer at a narrow bandwidth, or where the very pair is needed.
//
// The median's default gradient is a constant added to `W`: the one that makes `Σ W∘D` zero. With `G = D∘∂k/∂D`, that
// sum is `α Σ L∘G + β Σ K∘G + 2 u·G1`, so the sums' pass has it before `W` is written.
//
// `W` is scaled by a power of two, from bounds that the same pass measures, and its rows are summed after rounding,
// so that the gradient's two terms cancel exactly. In one piece it is rounded up or down at random, by each entry's
// place, so that blocks of equal entries don't all err one way.
//
// Emulation can't show the following, which rest on reading the kernels against CUDA's rules. A block that finishes a
// stage sees what the others wrote before their fence. 16-byte loads touch a caller's tensor only where it is
// aligned. Arguments are under 4 KB, shared memory is under 48 KB, and grids are checked against their limits. How
// tensor cores round their sums is taken from Fasi et al. (2021).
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
