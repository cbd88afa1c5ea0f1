// A whole head fit: Z = XV with V = Wᵀ, a loss's gradient in Z, and the optimiser on each tile of XᵀZ' as it is made.
// X is packed once, and nothing leaves the workspace until the last step.
#pragma once

#include <optional>

#include "cpu/centroids.h"

namespace fk::FK_PATH {

// V, its optimiser's state, and the rows that it projects. All start as zero.
template <class T>
struct LearnedMatrix {
  Index count, width;
  Matrix<T> x, v, gradient_squares, histories;

  LearnedMatrix(Arena& arena, Index count, Index width)
      : count(count),
        width(width),
        x(Matrix<T>::take(arena, count, width)),
        v(Matrix<T>::take(arena, width, width)),
        gradient_squares(Matrix<T>::take(arena, width, width)),
        histories(Matrix<T>::take(arena, width, width)) {}

  void start_as_identity(Team team) const {
    team.each(blocks_of(width, kTile), [&](Index panel) {
      for (Index k = panel * kTile; k < lesser(width, (panel + 1) * kTile); ++k) *v.at(k, k) = 1;
    });
  }

  void project(Team team, Matrix<T> z) const { multiply<false>(team, z, x, v, count, width, width); }

  // `scratch` has a tile for each thread.
  void update(Team team, Matrix<T> z_gradient, Optimiser<T> optimiser, T* scratch) const {
    each_tile(team, width, width, [&, optimiser](Tile tile) {
      T* gradient = scratch + team.rank * kTileArea;
      multiply_deep<true>(gradient, x, z_gradient, tile, count);
      T *weights = v.at(tile.row, tile.column), *squares = gradient_squares.at(tile.row, tile.column);
      T* past = histories.at(tile.row, tile.column);
      for (int r = 0; r < tile.rows; ++r) {
        for (int at = r * kTile; at < r * kTile + tile.columns; at += kLanes<T>) {
          auto weight = load(weights + at), square = load(squares + at), history = load(past + at);
          optimiser.update(load(gradient + at), weight, square, history);
          store(weights + at, weight);
          store(squares + at, square);
          store(past + at, history);
        }
      }
    });
  }

  // As W, into place `number` of an array of d×d matrices.
  void write(Team team, void* matrices, Index number) const {
    const auto out = Matrix<T>::row_major(matrices, number * width, width);
    each_tile(team, width, width, [&](Tile tile) { transpose_tile(out, v.at(tile.row, tile.column), tile); });
  }
};

template <class T>
class ProjectionFit {
 public:
  // `call.loss.labels` number each problem's classes from zero.
  ProjectionFit(Arena& arena, const Projection& call, const Slice& slice, int threads, Index tile_budget)
      : call_(call),
        slice_(slice),
        width_(call.loss.width[0]),
        begin_(arena.take<char>(0)),
        of_rows_(arena, slice.n, width_),
        z_(arena, slice.n, width_),
        scratch_(arena.take<T>(threads * kTileArea)) {
    if (call.has_centroids()) centroid_loss_.emplace(arena, slice.labels, slice.n, width_);
    if (call.fit_loss == FitLoss::copa) of_centroids_.emplace(arena, centroid_loss_->centroids.count, width_);
    end_ = arena.take<char>(0);
    if (call.has_centroids()) return;
    mokd_loss_.emplace(arena, call.loss, slice, threads, tile_budget);
    mokd_loss_->sides[0].rows.matrix = AnyMatrix<T>::of(z_.rows);
    mokd_loss_->gradients[0] = AnyMatrix<T>::of(z_.gradient);
  }

  void run(Team team) {
    start(team);
    for (int step = 0; step < call_.steps; ++step) {
      if (call_.history) write_weights(team, step);
      if (step) of_rows_.project(team, z_.rows);
      const T loss = evaluate(team);
      if (team.rank == 0) static_cast<T*>(call_.losses)[slice_.problem * call_.steps + step] = loss;
      const auto optimiser = Optimiser<T>::at(call_, step);
      of_rows_.update(team, z_.gradient, optimiser, scratch_);
      if (of_centroids_) of_centroids_->update(team, centroid_loss_->centroids.gradient, optimiser, scratch_);
    }
    write_weights(team, call_.history ? call_.steps : 0);
  }

 private:
  const Projection& call_;
  Slice slice_;
  Index width_;
  char *begin_, *end_;  // of what starts as zero
  LearnedMatrix<T> of_rows_;
  UnitRows<T> z_;
  T* scratch_;
  std::optional<LearnedMatrix<T>> of_centroids_;  // CoPA's B
  std::optional<CentroidLoss<T>> centroid_loss_;
  std::optional<Workspace<T>> mokd_loss_;

  void start(Team team) const {
    const Index bytes = end_ - begin_;
    team.each(team.size, [&](Index part) {
      std::fill(begin_ + bytes * part / team.size, begin_ + bytes * (part + 1) / team.size, 0);
    });
    const auto x = Matrix<T>::row_major(call_.loss.input[0], slice_.start, width_);
    each_tile(team, slice_.n, width_, [&](Tile tile) {
      for (Index i = tile.row; i < tile.row + tile.rows; ++i) {
        std::copy_n(x.at(i, tile.column), tile.columns, of_rows_.x.at(i, tile.column));
        std::copy_n(x.at(i, tile.column), tile.columns, z_.rows.at(i, tile.column));  // the first step's projection
      }
    });
    of_rows_.start_as_identity(team);
    if (!of_centroids_) return;
    centroid_loss_->sum_classes(team, of_rows_.x, of_centroids_->x);
    of_centroids_->start_as_identity(team);
  }

  T evaluate(Team team) {
    if (of_centroids_) {
      of_centroids_->project(team, centroid_loss_->centroids.rows);
      return static_cast<T>(centroid_loss_->copa(team, z_));
    }
    if (centroid_loss_) return static_cast<T>(centroid_loss_->cross_entropy(team, z_));
    z_.normalise(team);
    solve_dependence(team, *mokd_loss_);
    z_.backward(team);
    return static_cast<const T*>(call_.loss.result)[slice_.problem];
  }

  void write_weights(Team team, int step) const {
    const Index first = (slice_.problem * (call_.history ? call_.steps + 1 : 1) + step) * call_.matrices();
    of_rows_.write(team, call_.weight, first);
    if (of_centroids_) of_centroids_->write(team, call_.weight, first + 1);
  }
};

template <class T>
void run_projection(Projection call, const Batch& batch, const Runtime& runtime) {
  std::vector<Index> labels;
  for (Index problem = 0; problem < batch.count(); ++problem) {
    const Index* given = call.loss.labels + labels.size();
    std::vector<Index> classes(given, given + batch.size(problem));
    std::sort(classes.begin(), classes.end());
    classes.erase(std::unique(classes.begin(), classes.end()), classes.end());
    for (Index i = 0; i < batch.size(problem); ++i) {
      labels.push_back(std::lower_bound(classes.begin(), classes.end(), given[i]) - classes.begin());
    }
  }
  std::vector<T> values(batch.count());
  call.loss.labels = labels.data();
  call.loss.result = values.data();
  call.loss.gradient[0] = const_cast<void*>(call.loss.input[0]);  // asks for one; each fit redirects it to its own
  const double width = call.loss.width[0];
  run_batch(
      Slices(call.loss, batch).all, runtime,
      [&](const Slice& slice) {
        return (slice.n + 32) * width * (2 * width + (call.has_centroids() ? 0 : 1.5 * slice.n));
      },
      [&](const Slice& slice, Arena& arena, int threads) {
        return ProjectionFit<T>(arena, call, slice, threads, runtime.tile_budget);
      },
      [](ProjectionFit<T>& fit, Team team) { fit.run(team); });
}

}  // namespace fk::FK_PATH
