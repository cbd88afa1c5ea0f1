// A whole head fit: Z = XV with V = Wᵀ, a loss's gradient in Z, and Adadelta on each tile of XᵀZ' as it is made.
// X is packed once, and nothing leaves the workspace until the last step.
#pragma once

#include <optional>

#include "common/projection.h"
#include "cpu/dependence.h"

namespace fk::FK_PATH {

// Rows scaled to unit length, and the gradient back through that.
template <class T>
struct UnitRows {
  using V = Vector<T>;
  Index count, width;
  Matrix<T> rows, gradient;
  T* inverse_norms;

  UnitRows(Arena& arena, Index count, Index width)
      : count(count),
        width(width),
        rows(Matrix<T>::take(arena, count, width)),
        gradient(Matrix<T>::take(arena, count, width)),
        inverse_norms(arena.take<T>(count)) {}

  template <class Body>
  void each_row(Team team, Body body) const {
    team.each(blocks_of(count, kTile / 2), [&](Index block) {
      for (Index i = block * kTile / 2; i < lesser(count, (block + 1) * kTile / 2); ++i) body(i);
    });
  }

  template <class Body>
  FK_INLINE void each_vector(Body body) const {
    for (Index panel = 0; panel < width; panel += kTile) {
      for (int c = 0; c < tile_extent(width, panel); c += kLanes<T>) body(panel, c);
    }
  }

  FK_INLINE T dot(Matrix<T> other, Index i) const {
    V sum{};
    each_vector([&](Index panel, int c) { sum += load(rows.at(i, panel) + c) * load(other.at(i, panel) + c); });
    return sum_lanes<T>(sum);
  }

  void normalise(Team team) const {
    each_row(team, [&](Index i) {
      const T scale = inverse_norms[i] = inverse_norm(dot(rows, i));
      each_vector([&](Index panel, int c) { store(rows.at(i, panel) + c, load(rows.at(i, panel) + c) * scale); });
    });
  }

  // `extra(i, panel, c)` is a gradient that reaches the row before its normalisation.
  template <class Extra>
  void backward(Team team, Extra extra) const {
    each_row(team, [&](Index i) {
      const T along = dot(gradient, i), scale = inverse_norms[i];
      each_vector([&](Index panel, int c) {
        T* to = gradient.at(i, panel) + c;
        store(to, (load(to) - along * load(rows.at(i, panel) + c)) * scale + extra(i, panel, c));
      });
    });
  }

  void backward(Team team) const {
    backward(team, [](Index, Index, int) { return V{}; });
  }
};

// Cross-entropy of scaled cosines to the class centroids. A sum of rows has its mean's direction, and stands for it.
template <class T>
class CentroidLoss {
 public:
  CentroidLoss(Arena& arena, Index n, Index classes, Index width)
      : centroids_(arena, classes, width),
        transposed_(Matrix<T>::take(arena, width, classes)),
        cosines_(Matrix<T>::take(arena, n, classes)),
        losses_(arena.take<double>(n)) {}

  double evaluate(Team team, const UnitRows<T>& z, const Index* labels) const {
    const Index n = z.count, width = z.width, classes = centroids_.count;
    team.each(blocks_of(width, kTile), [&](Index panel) {
      T* sums = centroids_.rows.at(0, panel * kTile);
      std::fill_n(sums, classes * kTile, T{0});
      for (Index i = 0; i < n; ++i) {
        T* sum = sums + labels[i] * kTile;
        const T* row = z.rows.at(i, panel * kTile);
        for (int c = 0; c < kTile; c += kLanes<T>) store(sum + c, load(sum + c) + load(row + c));
      }
    });
    z.normalise(team);
    centroids_.normalise(team);
    each_tile(team, classes, width,
              [&](Tile tile) { transpose_tile(transposed_, centroids_.rows.at(tile.row, tile.column), tile); });
    multiply<false>(team, cosines_, z.rows, transposed_, n, classes, width);
    z.each_row(team, [&](Index i) {
      losses_[i] = centroid_loss<T>([&](Index c) -> T& { return *cosines_.at(i, c); }, classes, labels[i], n);
    });
    multiply<false>(team, z.gradient, cosines_, centroids_.rows, n, width, classes);
    multiply<true>(team, centroids_.gradient, cosines_, z.rows, classes, width, n);
    centroids_.backward(team);
    z.backward(team, [&](Index i, Index panel, int c) { return load(centroids_.gradient.at(labels[i], panel) + c); });
    return std::accumulate(losses_, losses_ + n, 0.0);
  }

 private:
  UnitRows<T> centroids_;
  Matrix<T> transposed_, cosines_;
  double* losses_;
};

template <class T>
class ProjectionFit {
 public:
  // `call.loss.labels` number each problem's classes from zero.
  ProjectionFit(Arena& arena, const Projection& call, Slice slice, int threads, Index tile_budget)
      : call_(call),
        slice_(slice),
        width_(call.loss.width[0]),
        labels_(call.loss.labels + slice.start),
        begin_(arena.take<char>(0)),
        x_(Matrix<T>::take(arena, slice.n, width_)),
        v_(Matrix<T>::take(arena, width_, width_)),
        gradient_squares_(Matrix<T>::take(arena, width_, width_)),
        step_squares_(Matrix<T>::take(arena, width_, width_)),
        z_(arena, slice.n, width_),
        scratch_(arena.take<T>(threads * kTileArea)) {
    if (call.centroid_loss) {
      centroid_loss_.emplace(arena, slice.n, 1 + *std::max_element(labels_, labels_ + slice.n), width_);
    }
    end_ = arena.take<char>(0);
    if (call.centroid_loss) return;
    mokd_loss_.emplace(arena, call.loss, slice, threads, tile_budget);
    mokd_loss_->sides[0].rows.matrix = AnyMatrix<T>::of(z_.rows);
    mokd_loss_->gradients[0] = AnyMatrix<T>::of(z_.gradient);
  }

  void run(Team team) {
    start(team);
    for (int step = 0; step < call_.steps; ++step) {
      if (call_.history) write_weight(team, step);
      if (step) multiply<false>(team, z_.rows, x_, v_, slice_.n, width_, width_);
      const T loss = evaluate(team);
      if (team.rank == 0) static_cast<T*>(call_.losses)[slice_.problem * call_.steps + step] = loss;
      update(team);
    }
    write_weight(team, call_.history ? call_.steps : 0);
  }

 private:
  const Projection& call_;
  Slice slice_;
  Index width_;
  const Index* labels_;
  char *begin_, *end_;  // of what starts as zero
  Matrix<T> x_, v_, gradient_squares_, step_squares_;
  UnitRows<T> z_;
  T* scratch_;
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
        std::copy_n(x.at(i, tile.column), tile.columns, x_.at(i, tile.column));
        std::copy_n(x.at(i, tile.column), tile.columns, z_.rows.at(i, tile.column));  // V starts as the identity
      }
      for (Index k = tile.column; k < tile.column + tile.columns && tile.row == 0; ++k) *v_.at(k, k) = 1;
    });
  }

  T evaluate(Team team) {
    if (centroid_loss_) return static_cast<T>(centroid_loss_->evaluate(team, z_, labels_));
    z_.normalise(team);
    solve_dependence(team, *mokd_loss_);
    z_.backward(team);
    return static_cast<const T*>(call_.loss.result)[slice_.problem];
  }

  void update(Team team) const {
    const T rate = static_cast<T>(call_.rate), decay = static_cast<T>(call_.weight_decay);
    each_tile(team, width_, width_, [&](Tile tile) {
      T* gradient = scratch_ + team.rank * kTileArea;
      multiply_deep<true>(gradient, x_, z_.gradient, tile, slice_.n);
      T *v = v_.at(tile.row, tile.column), *gradient_squares = gradient_squares_.at(tile.row, tile.column);
      T* step_squares = step_squares_.at(tile.row, tile.column);
      for (int r = 0; r < tile.rows; ++r) {
        for (int at = r * kTile; at < r * kTile + tile.columns; at += kLanes<T>) {
          auto weight = load(v + at), gradient_square = load(gradient_squares + at),
               step_square = load(step_squares + at);
          adadelta(load(gradient + at), rate, decay, weight, gradient_square, step_square);
          store(v + at, weight);
          store(gradient_squares + at, gradient_square);
          store(step_squares + at, step_square);
        }
      }
    });
  }

  void write_weight(Team team, int step) const {
    const Index number = slice_.problem * (call_.history ? call_.steps + 1 : 1) + step;
    const auto out = Matrix<T>::row_major(call_.weight, number * width_, width_);
    each_tile(team, width_, width_, [&](Tile tile) { transpose_tile(out, v_.at(tile.row, tile.column), tile); });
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
      batch, runtime, [&](double n) { return (n + 32) * width * (2 * width + (call.centroid_loss ? 0 : 1.5 * n)); },
      [&](Slice slice, Arena& arena, int threads) {
        return ProjectionFit<T>(arena, call, slice, threads, runtime.tile_budget);
      },
      [](ProjectionFit<T>& fit, Team team) { fit.run(team); });
}

}  // namespace fk::FK_PATH
