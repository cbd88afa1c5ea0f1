// A batch's problems, each with the places of its rows.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/placement.h"

namespace fk::FK_PATH {

struct Slice : Placement {
  Index problem, start;  // its number, and its first row among the whole batch's
  const Index* labels;   // of its n rows, or null
};

class Slices {
 public:
  std::vector<Slice> all;

  Slices(const Dependence& call, const Batch& batch) {
    Index start = 0, widest = 0;
    for (Index problem = 0; problem < batch.count(); start += batch.size(problem++)) {
      const Index n = batch.size(problem);
      const Layer x = layer_of(call, 0, problem, start), y = layer_of(call, 1, problem, start);
      all.push_back({{{x, y}, nullptr, n, n}, problem, start, call.labels ? call.labels + start : nullptr});
      widest = std::max({widest, x.width, y.width});
    }
    if (!call.keep) return;
    places_.resize(start), labels_.resize(call.labels ? start : 0);
    for (Slice& slice : all) leave_out_rows(call, widest, slice);
  }

 private:
  std::vector<int> places_;
  std::vector<Index> labels_;
  std::vector<double> zeros_;

  void leave_out_rows(const Dependence& call, Index widest, Slice& slice) {
    const bool* keep = call.keep + slice.start;
    const Index least = slice.least_rows(call.options.unbiased);
    slice.n = std::count(keep, keep + slice.room, true);
    if (slice.n == slice.room) return;
    int* places = places_.data() + slice.start;
    for (Index i = 0, kept = 0, other = slice.n; i < slice.room; ++i) {
      places[keep[i] ? kept++ : other++] = static_cast<int>(i);
    }
    slice.places = places;
    if (call.labels) {
      Index* labels = labels_.data() + slice.start;
      for (Index i = 0; i < slice.n && slice.n >= least; ++i) labels[i] = slice.labels[places[i]];
      slice.labels = labels;
    }
    if (slice.n >= least) return;
    zeros_.resize(least * widest);
    slice.silence(zeros_.data(), call.options.unbiased);
  }
};

// The call as one problem sees it.
inline Dependence call_for(Dependence call, const Slice& slice) {
  for (int side = 0; side < 2; ++side) call.set_side(side, slice.layers[side]);
  return call;
}

}  // namespace fk::FK_PATH
