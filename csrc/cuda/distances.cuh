// Stage 1: one side's symmetric tiles of squared distances, from the Gram product of its centred rows.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

template <class T>
struct ColumnParts {
  T sums[kWarps][kWarp];
  Count largest;
};

// A block takes 32 columns of one side of one problem. Means are relative to the first row, so that equal rows
// centre to exactly zero.
template <class T>
FK_KERNEL find_means(FK_ARGUMENT Workspace<T> space) {
  const Index x_groups = blocks_of(space.call.width[0], kWarp),
              groups = x_groups + blocks_of(space.call.width[1], kWarp);
  const Slice slice = space.table.slices[block() / groups];
  const int side = block() % groups >= x_groups;
  const Index width = space.call.width[side], column = (block() % groups - side * x_groups) * kWarp + lane();
  const T* x = space.input(slice, side);
  ColumnParts<T>& parts = shared<ColumnParts<T>>();
  if (thread() == 0) parts.largest = 0;
  __syncthreads();
  T sum = 0;
  typename Real<T>::Bits largest = 0;
  for (Index i = warp(); i < slice.n && column < width; i += kWarps) {
    const T deviation = x[i * width + column] - x[column];
    sum += deviation;
    largest = greater(largest, bits_as<typename Real<T>::Bits>(std::abs(deviation)));
  }
  parts.sums[warp()][lane()] = sum;
  atomicMax(&parts.largest, bits_as<Count>(static_cast<double>(bits_as<T>(largest))));
  __syncthreads();
  if (thread() == 0) atomicMax(&space.state(slice.problem, side).largest_deviation, parts.largest);
  if (warp() > 0 || column >= width) return;
  for (int w = 1; w < kWarps; ++w) sum += parts.sums[w][lane()];
  space.mean[side][slice.problem * width + column] = x[column] + sum / slice.n;
}

template <class T>
FK_KERNEL centre_rows(FK_ARGUMENT Workspace<T> space) {
  const Band band(space.table, kRowWays);
  const Index i = band.warp_row();
  for (int side = 0; side < space.sides; ++side) {
    const Index width = space.call.width[side];
    const T prescale = static_cast<T>(space.prescale(band, side));
    const T *x = space.input(band, side), *mean = space.mean[side] + band.problem * width;
    T norm = 0;
    for (Index k = lane(); k < width && i < band.n; k += kWarp) {
      const T centred = (x[i * width + k] - mean[k]) * prescale;
      space.centred[side][(band.first_row + i) * width + k] = centred;
      norm += centred * centred;
    }
    norm = sum_lanes(norm);
    if (lane() == 0 && i < band.n) space.norms[side][band.first_row + i] = norm;
  }
}

// Zero on the diagonal and outside the matrix. The linear kernel keeps the Gram matrix itself.
template <class T>
FK_DEVICE Fragment<T> compute_distances(const Workspace<T>& space, const Slice& slice, int side, Index row,
                                        Index column) {
  const Index width = space.call.width[side], n = slice.n;
  const T *centred = space.centred[side] + slice.first_row * width, *norms = space.norms[side] + slice.first_row;
  const auto gram =
      multiply_tile(Lines<T, true>(centred, width, row, n), Lines<T, true>(centred, width, column, n), width);
  if (space.call.options.kernel == Kernel::linear) return gram;
  Fragment<T> distances{};
  unsigned near = 0;
  each_inside(row, column, n, n, [&](int r, int c, Index i, Index j) {
    if (i == j) return;
    const T both = norms[i] + norms[j];
    distances(r, c) = both - 2 * gram(r, c);
    if (distances(r, c) < both * Real<T>::kNear) near |= 1u << (r * kQuad + c);
  });
  for (int entry = 0; near >> entry; ++entry) {  // rare: from the rows' difference instead
    if (!(near >> entry & 1)) continue;
    const T* a = space.input(slice, side) + (row + fragment_row() + entry / kQuad) * width;
    const T* b = space.input(slice, side) + (column + fragment_column() + entry % kQuad) * width;
    const T prescale = static_cast<T>(space.prescale(slice, side));
    T exact = 0;
    for (Index k = 0; k < width; ++k) {
      const T difference = (a[k] - b[k]) * prescale;
      exact += difference * difference;
    }
    each_entry([&](int r, int c) { distances(r, c) = r * kQuad + c == entry ? exact : distances(r, c); });
  }
  return distances;
}

// Any tile of a side: kept, recomputed, or for labels [same class].
template <class T>
FK_DEVICE Fragment<T> entries_of(const Workspace<T>& space, const Slice& slice, int side, Index row, Index column) {
  if (side >= space.sides) {
    Fragment<T> same{};
    if (!space.call.labels) return same;
    const Index* labels = space.call.labels + slice.first_row;
    each_inside(row, column, slice.n, slice.n,
                [&](int r, int c, Index i, Index j) { same(r, c) = labels[i] == labels[j]; });
    return same;
  }
  if (!space.keeps) return compute_distances(space, slice, side, row, column);
  const Index number = slice.first_tile + triangle(greater(row, column) / kTile) + lesser(row, column) / kTile;
  return load_tile(space.kept[side] + number * kTileArea, column < row);
}

// This block's tile, in a grid over every side's upper triangle.
struct UpperTile : Slice {
  int side;
  Index number, row, column;

  FK_DEVICE UpperTile(const Table& table, int sides) : Slice(table.of_tile(block() / sides)) {
    side = static_cast<int>(block() % sides);
    number = block() / sides;
    const Index j = triangle_column(number - first_tile);
    row = (number - first_tile - triangle(j)) * kTile;
    column = j * kTile;
  }
};

template <class T>
FK_KERNEL keep_distances(FK_ARGUMENT Workspace<T> space) {
  const UpperTile tile(space.table, space.sides);
  store_tile(space.kept[tile.side] + tile.number * kTileArea,
             compute_distances(space, tile, tile.side, tile.row, tile.column));
}

template <class T>
void prepare_distances(const Runtime& runtime, const Workspace<T>& space) {
  const Slice& total = space.table.total;
  check(cudaMemsetAsync(space.states, 0, total.problem * space.sides * sizeof(SideState),
                        static_cast<cudaStream_t>(runtime.stream)));
  const Index groups = blocks_of(space.call.width[0], kWarp) + blocks_of(space.call.width[1], kWarp);
  launch(runtime, find_means<T>, total.problem * groups, space);
  launch(runtime, centre_rows<T>, total.first_band * kRowWays, space);
  if (space.keeps) launch(runtime, keep_distances<T>, total.first_tile * space.sides, space);
}

}  // namespace fk::FK_PATH
