// Each problem's Placement, for a call that lists layers or leaves out rows. Its problems all have the same room.
#pragma once

#include <algorithm>

#include "common/placement.h"
#include "cuda/batch.cuh"

namespace fk::FK_PATH {

struct Placements {
  Placement* table;
  int* places;
  Index* labels;  // of the kept rows, at the start of each problem's room
  double* zeros;  // (problems, zero_count), for `Placement::silence`
  Index zero_count;

  Placements() = default;
  Placements(Arena& arena, const Dependence& call, Index problems, Index room) {
    const Index rows = call.keep ? problems * room : 0;
    zero_count = call.keep ? round_up(Placement::least_rows(true) * greater(call.width[0], call.width[1]), 2) : 0;
    table = arena.take<Placement>(problems);
    places = arena.take<int>(rows);
    labels = arena.take<Index>(call.labels ? rows : 0);
    zeros = arena.take<double>(problems * zero_count);
  }
};

// Fills a problem's places and labels, and returns how many rows it keeps. A thread has a stretch of them.
FK_DEVICE Index order_rows(const Dependence& call, const Placements& out, Index first_row, Index room) {
  const Index stretch = blocks_of(room, kThreads), begin = thread() * stretch, end = lesser(room, begin + stretch);
  const bool* keep = call.keep + first_row;
  int* counts = shared<Pack<int, kThreads>>().at;
  int kept = 0, total = 0;
  for (Index i = begin; i < end; ++i) kept += keep[i];
  counts[thread()] = kept, kept = 0;
  __syncthreads();
  for (int other = 0; other < kThreads; ++other) total += counts[other], kept += other < thread() ? counts[other] : 0;
  for (Index i = begin; i < end; ++i) {
    const Index place = keep[i] ? kept++ : total + i - kept;
    out.places[first_row + place] = static_cast<int>(i);
    if (call.labels)
      out.labels[first_row + place] =
          total < Placement::least_rows(call.options.unbiased) ? 0 : call.labels[first_row + i];
  }
  return total;
}

// A block for each problem. `slices`, if there are any, learn their numbers of rows.
static FK_KERNEL place_rows(FK_ARGUMENT Dependence call, FK_ARGUMENT LayerList x, FK_ARGUMENT LayerList y,
                            Placements out, Index room, Slice* slices) {
  const Index problem = block(), first_row = problem * room;
  Placement placed{{x.count ? x.of[problem] : layer_from(call, 0, first_row),
                    y.count ? y.of[problem] : layer_from(call, 1, first_row)},
                   nullptr,
                   room,
                   room};
  if (call.keep) placed.n = order_rows(call, out, first_row, room);
  if (placed.n < room) placed.places = out.places + first_row;
  if (placed.n < Placement::least_rows(call.options.unbiased)) {
    double* zeros = out.zeros + problem * out.zero_count;
    WholeBlock{}.each(out.zero_count, [&](Index at) { zeros[at] = 0; });
    placed.silence(zeros, call.options.unbiased);
  }
  if (thread() != 0) return;
  out.table[problem] = placed;
  if (slices) slices[problem].n = placed.n;
}

inline void write_placements(const Runtime& runtime, const Dependence& call, const Placements& out, Index problems,
                             Index room, Slice* slices = nullptr) {
  LayerList lists[2] = {};
  for (int side = 0; side < 2; ++side) {
    if (call.layers[side]) std::copy_n(call.layers[side], lists[side].count = problems, lists[side].of);
  }
  launch(runtime, place_rows, problems, call, lists[0], lists[1], out, room, slices);
}

}  // namespace fk::FK_PATH
