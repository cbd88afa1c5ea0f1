// Losses on the cosines of rows to class centroids. A sum of rows has its mean's direction, and stands for it.
#pragma once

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

template <class T>
class CentroidLoss {
 public:
  UnitRows<T> centroids;

  // `labels` number the classes from zero.
  CentroidLoss(Arena& arena, const Index* labels, Index n, Index width)
      : centroids(arena, 1 + *std::max_element(labels, labels + n), width),
        labels_(labels),
        n_(n),
        transposed_(Matrix<T>::take(arena, width, centroids.count)),
        cosines_(Matrix<T>::take(arena, n, centroids.count)),
        class_sizes_(arena.take<T>(centroids.count)),
        class_totals_(arena.take<T>(centroids.count)),
        losses_(arena.take<double>(n)) {}

  void sum_classes(Team team, Matrix<T> rows, Matrix<T> class_sums) const {
    team.each(blocks_of(centroids.width, kTile), [&](Index panel) {
      T* sums = class_sums.at(0, panel * kTile);
      std::fill_n(sums, centroids.count * kTile, T{0});
      for (Index i = 0; i < n_; ++i) {
        T* sum = sums + labels_[i] * kTile;
        const T* row = rows.at(i, panel * kTile);
        for (int c = 0; c < kTile; c += kLanes<T>) store(sum + c, load(sum + c) + load(row + c));
      }
    });
  }

  // The centroids are those of z, so their gradient goes on to it.
  double cross_entropy(Team team, const UnitRows<T>& z) const {
    sum_classes(team, z.rows, centroids.rows);
    find_cosines(team, z);
    z.each_row(team, [&](Index i) { losses_[i] = centroid_loss<T>(row(i), centroids.count, labels_[i], n_); });
    spread_derivatives(team, z);
    z.backward(team, [&](Index i, Index panel, int c) { return load(centroids.gradient.at(labels_[i], panel) + c); });
    return std::accumulate(losses_, losses_ + n_, 0.0);
  }

  // The caller has filled `centroids.rows`, and gets their gradient.
  double copa(Team team, const UnitRows<T>& z) const {
    find_cosines(team, z);
    z.each_row(team, [&](Index i) {
      for (Index c = 0; c < centroids.count; ++c) row(i)(c) = copa_exponential(row(i)(c));
    });
    centroids.each_row(team, [&](Index c) {
      double total = 0;
      for (Index i = 0; i < n_; ++i) total += row(i)(c);
      class_totals_[c] = static_cast<T>(total);
      class_sizes_[c] = static_cast<T>(std::count(labels_, labels_ + n_, c));
    });
    z.each_row(team, [&](Index i) {
      losses_[i] = copa_loss<T>(row(i), class_sizes_, class_totals_, centroids.count, labels_[i], n_);
    });
    spread_derivatives(team, z);
    z.backward(team);
    return std::accumulate(losses_, losses_ + n_, 0.0);
  }

 private:
  const Index* labels_;
  Index n_;
  Matrix<T> transposed_, cosines_;  // a loss replaces each cosine by its derivative
  T *class_sizes_, *class_totals_;
  double* losses_;

  auto row(Index i) const {
    return [this, i](Index c) -> T& { return *cosines_.at(i, c); };
  }

  void find_cosines(Team team, const UnitRows<T>& z) const {
    z.normalise(team);
    centroids.normalise(team);
    each_tile(team, centroids.count, z.width,
              [&](Tile tile) { transpose_tile(transposed_, centroids.rows.at(tile.row, tile.column), tile); });
    multiply<false>(team, cosines_, z.rows, transposed_, n_, centroids.count, z.width);
  }

  // To the unit rows, and to the centroids before their normalisation.
  void spread_derivatives(Team team, const UnitRows<T>& z) const {
    multiply<false>(team, z.gradient, cosines_, centroids.rows, n_, z.width, centroids.count);
    multiply<true>(team, centroids.gradient, cosines_, z.rows, centroids.count, z.width, n_);
    centroids.backward(team);
  }
};

}  // namespace fk::FK_PATH
