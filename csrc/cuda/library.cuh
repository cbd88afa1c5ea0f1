// The large products, as the caller's library is asked for them: cuBLAS, through torch.
#pragma once

#include "cuda/workspace.cuh"

namespace fk::FK_PATH {

// A side's rows from `row` on, for every problem of the group, which all have n rows.
template <class T>
Strided library_rows(const Workspace<T>& space, int side, Index n, Index row) {
  const Index width = space.call.width[side];
  const void* rows = space.centred[side] ? space.centred[side] : space.call.input[side];
  return {advanced(rows, space.call.format[side], row * width), n * width, width, 1};
}

// Queues a panel's Gram product, into one strip for each problem and each chunk of the depth.
template <class T>
void multiply_gram(const Runtime& runtime, const Workspace<T>& space, const Panel& panel, int side) {
  const Format format = space.call.format[side];
  const Index problems = space.table.total.problem, n = space.table.total.first_row / problems;
  const Index rows = lesser(n, panel.end_band * kTile) - panel.first_row(), columns = n - panel.first_row();
  const Index width = space.call.width[side], chunks = space.depth_chunks(side), elements = space.strip_elements(panel);
  const Strided x = library_rows(space, side, n, panel.first_row());
  // `count` products, each one step further on in x and in the strips.
  const auto multiply = [&](Index problem, Index chunk, Index count, Index x_step, Index strip_step) {
    const Strided a{advanced(x.data, format, problem * x.batch_stride + chunk * kMostDepth), x_step, width, 1};
    const Strided out{space.strip + (problem * chunks + chunk) * elements, strip_step, space.strip_width(panel), 1};
    const Index depth = lesser(kMostDepth, width - chunk * kMostDepth);
    runtime.multiply({format, count, rows, columns, depth, a, a.transposed(), out});
  };
  // The batch runs over whole chunks or over problems, whichever makes fewer calls.
  const Index whole_chunks = width / kMostDepth > problems ? width / kMostDepth : 0;
  for (Index problem = 0; problem < problems && whole_chunks; ++problem) {
    multiply(problem, 0, whole_chunks, kMostDepth, elements);
  }
  for (Index chunk = whole_chunks; chunk < chunks; ++chunk)
    multiply(0, chunk, problems, x.batch_stride, chunks * elements);
}

// A power of two that brings float16 weights to the top of that format's range.
template <class T>
FK_DEVICE T weight_scale(const Workspace<T>& space, Index problem, int side) {
  if (space.call.format[side] != Format::float16) return 1;
  return static_cast<T>(
      lesser(0x1p14 * prescale_for(bits_as<double>(space.state(problem, side).largest_weight)), 0x1p126));
}

// Lays a panel's tiles of W out as a strip in the input's format. Its square on the diagonal is filled both ways.
template <class T>
FK_KERNEL write_strip(FK_ARGUMENT Workspace<T> space, Panel panel, int side) {
  const UpperTile tile(space.table, panel, block());
  if (!space.state(tile.problem, side).library) return;
  const T scale = weight_scale(space, tile.problem, side);
  const Index width = space.strip_width(panel);
  const int copies = tile.band < tile.column_band && tile.column_band < panel.end_band ? 2 : 1;
  for (int copy = 0; copy < copies; ++copy) {
    const Index band = copy ? tile.column_band : tile.band, column_band = copy ? tile.band : tile.column_band;
    const Fragment<T> weights = entries_of(space, tile, panel, side, band, column_band);
    const Index row = (band - panel.first_band) * kTile + fragment_row();
    const Index corner = tile.problem * space.strip_elements(panel) + row * width +
                         (column_band - panel.first_band) * kTile + fragment_column();
    each_entry([&](int r, int c) {
      store_element(space.strip, space.call.format[side], corner + r * width + c, weights(r, c) * scale);
    });
  }
}

// Queues a panel's share of WX: the strip gives its own rows', and the strip's mirror image the later rows'.
template <class T>
void multiply_weights(const Runtime& runtime, const Workspace<T>& space, const Panel& panel, int side) {
  launch(runtime, write_strip<T>, panel.tiles, space, panel, side);
  const Format format = space.call.format[side];
  const Index problems = space.table.total.problem, n = space.table.total.first_row / problems;
  const Index width = space.call.width[side], first = panel.first_row(), end = lesser(n, panel.end_band * kTile);
  const Strided x = library_rows(space, side, n, first);
  const auto strip = [&](Index column) {
    return Strided{advanced<const void>(space.strip, format, column), space.strip_elements(panel),
                   space.strip_width(panel), 1};
  };
  const auto out = [&](Index row) { return Strided{space.pulled + row * width, n * width, width, 1}; };
  runtime.multiply({format, problems, end - first, width, n - first, strip(0), x, out(first)});
  if (end < n)
    runtime.multiply({format, problems, n - end, width, end - first, strip(end - first).transposed(), x, out(end)});
}

}  // namespace fk::FK_PATH
