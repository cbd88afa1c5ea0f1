// A batch's memory, which every kernel of the pipeline takes as its argument.
#pragma once

#include "common/variance.h"
#include "cuda/batch.cuh"

namespace fk::FK_PATH {

constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
constexpr Index kBlocksToFill = 512;  // a few for each multiprocessor of a large card
constexpr Index kMostParts = 8;

// One side of one problem. All zero at the start.
struct SideState {
  Count largest_deviation;  // a double's bits, which order as it does, with NaN last
  Count prefix, rank;       // the median's digits so far, and its rank among the distances that share them
  Count pair_complement;    // ~(i·n + j), so that the greatest is the first pair and zero is none
  Count bins[kBins];
};

template <class T>
struct Workspace {
  Dependence call;
  Table table;
  bool keeps;
  int sides;      // 1 where y is labels
  int parts;      // of the row sums: blocks that share a band
  Index ways[2];  // of the gradient: blocks that share a band's columns
  SideState* states;
  T *mean[2], *centred[2], *norms[2], *kept[2];
  Term<T>* terms;
  double *sums, *slopes;
  T* vectors;

  Workspace(Arena& arena, const Dependence& given, const Batch& batch, Index tile_budget)
      : call(given), table(take_table(arena, batch)), sides(given.input[1] ? 2 : 1) {
    const Slice& total = table.total;
    const Index count = call.options.terms;
    keeps = sides * total.first_tile * kTileArea * static_cast<Index>(sizeof(T)) <= tile_budget;
    const Index wanted = blocks_of(kBlocksToFill, total.first_band);
    parts = static_cast<int>(lesser(lesser(wanted, table.most_bands), Index{kMostParts}));
    states = arena.take<SideState>(total.problem * sides);
    for (int side = 0; side < 2; ++side) {
      const Index panels = call.gradient[side] ? blocks_of(call.width[side], kTile) : 1;
      ways[side] = !wants_weights(call, side) ? 0 : keeps ? lesser(wanted, panels) : 1;
      mean[side] = arena.take<T>(total.problem * call.width[side]);
      centred[side] = arena.take<T>(total.first_row * call.width[side]);
      norms[side] = arena.take<T>(total.first_row);
      kept[side] = keeps && side < sides ? arena.take<T>(total.first_tile * kTileArea) : nullptr;
    }
    terms = arena.take<Term<T>>(total.problem * count);
    sums = arena.take<double>(parts * count * kSums * total.first_row);
    slopes = arena.take<double>(total.first_band * count * 2);
    vectors = arena.take<T>(count * kRowVectors * total.first_row);
  }

  FK_DEVICE SideState& state(Index problem, int side) const { return states[problem * sides + side]; }
  FK_DEVICE Term<T>* terms_of(const Slice& slice) const { return terms + slice.problem * call.options.terms; }

  FK_DEVICE const T* input(const Slice& slice, int side) const {
    return static_cast<const T*>(call.input[side]) + slice.first_row * call.width[side];
  }

  FK_DEVICE double prescale(const Slice& slice, int side) const {
    return prescale_for(bits_as<double>(state(slice.problem, side).largest_deviation));
  }

  FK_DEVICE TermRows<T> rows(const Slice& slice, int term) const {
    const Index stride = table.total.first_row;
    return {sums + term * (kSums * stride) + slice.first_row, vectors + term * (kRowVectors * stride) + slice.first_row,
            stride, call.options.terms * (kSums * stride), parts};
  }
};

}  // namespace fk::FK_PATH
