// A whole batch of head fits: Z = XWᵀ, a loss's gradient in Z, and Adadelta on each tile of Z'ᵀX as it is made.
#pragma once

#include <optional>

#include "cuda/centroids.cuh"
#include "cuda/dependence.cuh"

namespace fk::FK_PATH {

// This block's tile, in a grid over every problem's W.
struct WeightPosition : Slice {
  Index row, column;

  FK_DEVICE WeightPosition(const Table& table, Index panels) : Slice(table.slices[block() / (panels * panels)]) {
    row = block() / panels % panels * kTile;
    column = block() % panels * kTile;
  }
};

template <class T>
FK_KERNEL start_weights(FK_ARGUMENT Fit<T> fit) {
  const WeightPosition tile(fit.table, fit.panels);
  const Index width = fit.width;
  each_inside(tile.row, tile.column, width, width, [&](int, int, Index i, Index k) {
    fit.weight[tile.problem * fit.weight_stride + i * width + k] = i == k;
    fit.gradient_squares[(tile.problem * width + i) * width + k] = 0;
    fit.step_squares[(tile.problem * width + i) * width + k] = 0;
  });
}

template <class T>
FK_KERNEL project_rows(FK_ARGUMENT Fit<T> fit) {
  const Band band(fit.table, fit.panels);
  const Index width = fit.width, first = band.first_row * width, panel = band.way * kTile;
  const auto z =
      multiply_tile(Lines<T, true>(fit.x + first, width, band.row, band.n),
                    Lines<T, true>(fit.weight + band.problem * fit.weight_stride, width, panel, width), width);
  each_inside(band.row, panel, band.n, width,
              [&](int r, int c, Index i, Index k) { fit.z.rows[first + i * width + k] = z(r, c); });
}

// `updated` is the same as `fit.weight`, or the next step of the history.
template <class T>
FK_KERNEL update_weights(FK_ARGUMENT Fit<T> fit, T* updated, T rate, T decay, T* step_losses, int steps) {
  const WeightPosition tile(fit.table, fit.panels);
  const Index width = fit.width, first = tile.first_row * width;
  const auto gradient = multiply_tile(Lines<T, false>(fit.z.gradient + first, width, tile.row, width),
                                      Lines<T, false>(fit.x + first, width, tile.column, width), tile.n);
  each_inside(tile.row, tile.column, width, width, [&](int r, int c, Index i, Index k) {
    const Index at = tile.problem * fit.weight_stride + i * width + k, state = (tile.problem * width + i) * width + k;
    T weight = fit.weight[at];
    adadelta(gradient(r, c), rate, decay, weight, fit.gradient_squares[state], fit.step_squares[state]);
    updated[at] = weight;
  });
  if (tile.row + tile.column + thread() == 0) step_losses[tile.problem * steps] = fit.values[tile.problem];
}

template <class T>
void run_projection(const Projection& call, const Batch& batch, const Runtime& runtime) {
  std::optional<Workspace<T>> mokd;
  Fit<T> fit = allocate(runtime, [&](Arena& arena) {
    const Fit<T> state(arena, call, batch);
    Dependence loss = call.loss;
    loss.input[0] = state.z.rows;
    loss.gradient[0] = state.z.gradient;
    loss.result = state.values;
    if (!call.centroid_loss) mokd.emplace(arena, loss, batch, runtime.tile_budget);
    return state;
  });
  const Index problems = batch.count(), bands = fit.table.total.first_band, tiles = problems * fit.panels * fit.panels;
  write_table(runtime, batch, fit.table);
  launch(runtime, start_weights<T>, tiles, fit);
  if (mokd) mokd->table = fit.table;
  if (!mokd) launch(runtime, number_classes<T>, problems, fit, call.loss.labels);
  for (int step = 0; step < call.steps; ++step) {
    launch(runtime, project_rows<T>, bands * fit.panels, fit);
    if (mokd) {
      launch(runtime, normalise_rows<T>, bands * kRowWays, fit, fit.z);
      solve_dependence(runtime, *mokd);
      launch(runtime, normalise_backward<T>, bands * kRowWays, fit, fit.z, false);
    } else {
      evaluate_centroid_loss(runtime, fit);
    }
    T* updated = fit.weight + (call.history ? fit.width * fit.width : 0);
    launch(runtime, update_weights<T>, tiles, fit, updated, static_cast<T>(call.rate),
           static_cast<T>(call.weight_decay), static_cast<T*>(call.losses) + step, call.steps);
    fit.weight = updated;
  }
}

}  // namespace fk::FK_PATH
