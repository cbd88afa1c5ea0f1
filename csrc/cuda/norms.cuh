// Stage 0: each side's centre, its prescale and its rows' squared norms, and the library's operands.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

template <class T>
struct ColumnParts {
  TrimmedSum<T> of[kWarps][kWarp];
  Count largest;
};

// A block takes 32 columns of one side of one problem, and every `ways`th row. The first way writes the centre, so
// the linear kernel's mean is of a sample of at most 256 rows.
template <class T>
FK_KERNEL find_centres(FK_ARGUMENT Workspace<T> space) {
  const Index x_groups = blocks_of(space.call.width[0], kWarp), most_ways = space.centre_ways();
  const Index groups = space.column_groups(), group = block() % groups;
  const Slice slice = space.table.slices[block() / groups / most_ways];
  const Index way = block() / groups % most_ways, ways = blocks_of(slice.n, kRowsPerCentreBlock);
  if (way >= ways) return;
  const int side = group >= x_groups;
  const Index width = space.call.width[side];
  const Index own_column = (group - side * x_groups) * kWarp + lane(), column = lesser(own_column, width - 1);
  ColumnParts<T>& parts = shared<ColumnParts<T>>();
  if (thread() == 0) parts.largest = 0;
  __syncthreads();
  TrimmedSum<T> deviations{};
  typename Real<T>::Bits largest = 0;
  const T origin = space.with_input(slice, side, [&](auto x) {
    const T centre = robust_centre(slice.n, [&](Index i) { return x.at(i, column); });
    for (Index i = way + warp() * ways; i < slice.n; i += kWarps * ways) {
      const T deviation = x.at(i, column) - centre;
      deviations.add(deviation);
      largest = greater(largest, bits_as<typename Real<T>::Bits>(std::abs(deviation)));
    }
    return centre;
  });
  parts.of[warp()][lane()] = deviations;
  atomicMax(&parts.largest, bits_as<Count>(static_cast<double>(bits_as<T>(largest))));
  __syncthreads();
  if (thread() == 0) atomicMax(&space.state(slice.problem, side).largest_deviation, parts.largest);
  const bool writes = warp() == 0 && own_column < width;
  for (int w = 1; w < kWarps && writes; ++w) {
    const TrimmedSum<T> other = parts.of[w][lane()];
    deviations.sum += other.sum;
    deviations.add(other.least);
    deviations.add(other.most);
  }
  if (way == 0 && writes) {
    const KernelKind kind = kind_of(space.call.options.kernel);
    const T mean = kind.of_distances ? T{0} : deviations.sum / blocks_of(slice.n, ways);
    space.centre[side][slice.problem * width + column] =
        kind.shifts ? centre_in<T>(space.call.format[side], origin + mean) : T{0};
  }
  if (!follows_variance(space.call, side)) return;
  T* means = space.mean_of(slice, side) + column;
  if (writes) means[way * width] = (deviations.sum + deviations.least + deviations.most) / slice.n;
  if (ways == 1 || !arrives_last(space.column_tickets[slice.problem * groups + group], 1, ways) || !writes) return;
  T mean = 0;
  for (Index part = 0; part < ways; ++part) mean += means[part * width];
  means[0] = mean;
}

template <class T>
FK_DEVICE void settle_side(const Workspace<T>& space, const Slice& slice, int side, double prescale) {
  const WholeBlock group;
  double total = 0, squares = 0;
  group.each(slice.n, [&](Index i) {
    double norm = 0;
    for (Index chunk = 0; chunk < space.operands[side].chunks; ++chunk) {
      norm += space.norm_parts[side][chunk * space.table.total.first_row + slice.first_row + i];
    }
    const double own = space.norms[side][slice.first_row + i] = static_cast<T>(norm);
    total += own, squares += own * own;
  });
  total = group.sum(total), squares = group.sum(squares);
  if (!group.leads()) return;
  SideState& state = space.state(slice.problem, side);
  state.prescale = prescale;
  state.mean_norm = total / slice.n;
  state.mean_square_norm = squares / slice.n;
  state.search.done = !space.has_median(side) || !(total < INFINITY);
  state.search.end = Count{1} << (8 * sizeof(T) - 1);  // the sign is zero
  state.search.shift = 8 * sizeof(T) - 1 - kDigitBits;
}

// A warp takes one chunk of the columns of one row.
template <class T>
FK_KERNEL find_norms(FK_ARGUMENT Workspace<T> space) {
  const Index x_chunks = space.operands[0].chunks;
  Band band(space.table, kRowWays * (x_chunks + space.operands[1].chunks));
  const int side = band.way / kRowWays >= x_chunks;
  const Index chunk = band.way / kRowWays - side * x_chunks;
  band.way %= kRowWays;
  SideState& state = space.state(band.problem, side);
  const Operands<T>& operands = space.operands[side];
  const double prescale =
      kind_of(space.call.options.kernel).shifts ? prescale_for(bits_as<double>(state.largest_deviation)) : 1;
  const Index i = band.warp_row(), first = chunk * operands.chunk_width;
  const Index count = i < band.n ? lesser(operands.chunk_width, space.call.width[side] - first) : 0;
  T norm = 0;
  Count hash = 0;
  space.with_input(band, side, [&](auto x) {
    x.prescale = static_cast<T>(prescale);
    if (!space.library[side]) {
      for (Index k = lane(); k < count; k += kWarp) norm += x.centred(i, first + k) * x.centred(i, first + k);
      return;
    }
    // Several loads come before the stores, which the compiler would have to assume change them.
    for (Index start = lane(); start < operands.chunk_width; start += kQuad * kWarp) {
      Quad<T> values, centres;
#pragma unroll
      for (int at = 0; at < kQuad; ++at) {
        const Index k = start + at * kWarp;
        values.at[at] = k < count ? x.at(i, first + k) : T{0}, centres.at[at] = k < count ? x.centre[first + k] : T{0};
      }
#pragma unroll
      for (int at = 0; at < kQuad; ++at) {
        const Index k = start + at * kWarp;
        const T centred = (values.at[at] - centres.at[at]) * x.prescale;
        norm += centred * centred;
        hash += scrambled(bits_as<typename Real<T>::Bits>(values.at[at]) + (first + k) * kGoldenRatio);
        if (k < operands.chunk_width) operands.store(band.first_band, band.bands(), i, chunk, k, centred);
      }
    }
  });
  norm = sum_lanes(norm), hash = sum_lanes(hash);
  if (lane() == 0 && i < band.n) {
    space.norm_parts[side][chunk * space.table.total.first_row + band.first_row + i] = norm;
    if (space.library[side]) atomicAdd(space.hashes_of(band, side) + i, hash);
  }
  if (arrives_last(state.ticket, 1, band.bands() * kRowWays * operands.chunks))
    settle_side(space, band, side, prescale);
}

template <class T>
void prepare_sides(const Runtime& runtime, const Workspace<T>& space) {
  const Slice& total = space.table.total;
  launch(runtime, find_centres<T>, total.problem * space.centre_ways() * space.column_groups(), space);
  launch(runtime, find_norms<T>, total.first_band * kRowWays * (space.operands[0].chunks + space.operands[1].chunks),
         space);
}

}  // namespace fk::FK_PATH
