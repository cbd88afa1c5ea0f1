// Stage 0: each side's centre, its prescale and its rows' squared norms, and whether the library can multiply it.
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
FK_KERNEL find_centres(FK_ARGUMENT Workspace<T> space, Index most_ways) {
  const Index x_groups = blocks_of(space.call.width[0], kWarp);
  const Index groups = x_groups + blocks_of(space.call.width[1], kWarp), group = block() % groups;
  const Slice slice = space.table.slices[block() / groups / most_ways];
  const Index way = block() / groups % most_ways, ways = blocks_of(slice.n, kRowsPerCentreBlock);
  if (way >= ways) return;
  const int side = group >= x_groups;
  const Input<T> x = space.input(slice, side);
  const Index own_column = (group - side * x_groups) * kWarp + lane(), column = lesser(own_column, x.width - 1);
  ColumnParts<T>& parts = shared<ColumnParts<T>>();
  if (thread() == 0) parts.largest = 0;
  __syncthreads();
  const T origin = robust_centre(slice.n, [&](Index i) { return x.at(i, column); });
  TrimmedSum<T> deviations{};
  typename Real<T>::Bits largest = 0;
  for (Index i = way + warp() * ways; i < slice.n; i += kWarps * ways) {
    const T deviation = x.at(i, column) - origin;
    deviations.add(deviation);
    largest = greater(largest, bits_as<typename Real<T>::Bits>(std::abs(deviation)));
  }
  parts.of[warp()][lane()] = deviations;
  atomicMax(&parts.largest, bits_as<Count>(static_cast<double>(bits_as<T>(largest))));
  __syncthreads();
  if (thread() == 0) atomicMax(&space.state(slice.problem, side).largest_deviation, parts.largest);
  if (way > 0 || warp() > 0 || own_column >= x.width) return;
  for (int w = 1; w < kWarps; ++w) {
    const TrimmedSum<T> other = parts.of[w][lane()];
    deviations.sum += other.sum;
    deviations.add(other.least);
    deviations.add(other.most);
  }
  const T mean = space.call.options.kernel == Kernel::linear ? deviations.sum / blocks_of(slice.n, ways) : T{0};
  space.centre[side][slice.problem * x.width + column] = origin + mean;
}

// One row's squared norm over one chunk of the depth: centred and prescaled, or as it came.
template <class T>
FK_DEVICE T& norm_part(const Workspace<T>& space, int side, bool uncentred, Index chunk, Index row) {
  return space.norm_parts[side][(2 * chunk + uncentred) * space.table.total.first_row + row];
}

template <class T>
FK_DEVICE void settle_side(const Workspace<T>& space, const Slice& slice, int side, double prescale) {
  const WholeBlock group;
  const auto norm = [&](bool uncentred, Index i) {
    double total = 0;
    for (Index chunk = 0; chunk < space.depth_chunks(side); ++chunk) {
      total += norm_part(space, side, uncentred, chunk, slice.first_row + i);
    }
    return total;
  };
  const bool library_halves = space.library[side] && is_half(space.call.format[side]);
  bool uncentred = false;
  if (library_halves && prescale > 0x1p-40 && prescale < 0x1p20) {
    const double limit = most_cancellation(space.call.options.kernel, space.call.width[side]) / (prescale * prescale);
    double suitable = 0;
    group.each(slice.n, [&](Index i) { suitable += norm(true, i) <= limit * norm(false, i); });
    uncentred = 2 * group.sum(suitable) > slice.n;
  }
  double total = 0, squares = 0;
  group.each(slice.n, [&](Index i) {
    const double own = space.norms[side][slice.first_row + i] = static_cast<T>(norm(uncentred, i));
    total += own, squares += own * own;
  });
  total = group.sum(total), squares = group.sum(squares);
  if (!group.leads()) return;
  SideState& state = space.state(slice.problem, side);
  state.prescale = uncentred ? 1 : prescale;
  state.mean_norm = total / slice.n;
  state.mean_square_norm = squares / slice.n;
  state.uncentred = uncentred;
  state.library = library_halves ? uncentred : space.library[side];
  state.search.done = !space.has_median(side) || !(total < INFINITY);
  state.search.end = Count{1} << (8 * sizeof(T) - 1);  // the sign is zero
  state.search.shift = 8 * sizeof(T) - 1 - kDigitBits;
}

// A warp takes one chunk of the depth of one row.
template <class T>
FK_KERNEL find_norms(FK_ARGUMENT Workspace<T> space) {
  const Index x_chunks = space.depth_chunks(0);
  Band band(space.table, kRowWays * (x_chunks + space.depth_chunks(1)));
  const int side = band.way / kRowWays >= x_chunks;
  const Index chunk = band.way / kRowWays - side * x_chunks;
  band.way %= kRowWays;
  SideState& state = space.state(band.problem, side);
  const double prescale = prescale_for(bits_as<double>(state.largest_deviation));
  const Input<T> x = space.input(band, side);
  const Index i = band.warp_row(), end = i < band.n ? lesser(x.width, (chunk + 1) * kMostDepth) : 0;
  if (space.centred[side] && band.n <= i && i < band.room && chunk == 0) {  // the library multiplies these rows too
    for (Index k = lane(); k < x.width; k += kWarp) space.centred[side][(band.first_row + i) * x.width + k] = 0;
  }
  T centred_norm = 0, norm = 0;
  for (Index k = chunk * kMostDepth + lane(); k < end; k += kWarp) {
    const T value = x.at(i, k);
    T centred = (value - x.centre[k]) * static_cast<T>(prescale);
    if constexpr (std::is_same_v<T, float>) {
      // Rounded here, the library's products are exact, and its distances are those of the rounded rows.
      if (space.centred[side] && space.tf32) centred = rounded_to(kFloat16Digits, centred);
    }
    if (space.centred[side]) space.centred[side][(band.first_row + i) * x.width + k] = centred;
    centred_norm += centred * centred, norm += value * value;
  }
  centred_norm = sum_lanes(centred_norm), norm = sum_lanes(norm);
  if (lane() == 0 && i < band.n) {
    norm_part(space, side, false, chunk, band.first_row + i) = centred_norm;
    norm_part(space, side, true, chunk, band.first_row + i) = norm;
  }
  if (arrives_last(state.ticket, 1, band.bands() * kRowWays * space.depth_chunks(side))) {
    settle_side(space, band, side, prescale);
  }
}

template <class T>
void prepare_sides(const Runtime& runtime, const Workspace<T>& space) {
  const Slice& total = space.table.total;
  const Index groups = blocks_of(space.call.width[0], kWarp) + blocks_of(space.call.width[1], kWarp);
  const Index ways = blocks_of(space.table.most_bands * kTile, kRowsPerCentreBlock);
  launch(runtime, find_centres<T>, total.problem * ways * groups, space, ways);
  launch(runtime, find_norms<T>, total.first_band * kRowWays * (space.depth_chunks(0) + space.depth_chunks(1)), space);
}

}  // namespace fk::FK_PATH
