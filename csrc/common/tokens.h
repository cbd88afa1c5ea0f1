// Which tokens of padded sequences count. `kept_tokens` in fastkernels/reference.py states the rules.
#pragma once

#include "common/stages.h"

namespace fk::FK_PATH {

constexpr int kCoordinatesForOneMassive = 32;

// What is known of one sample, in one pair of layers.
template <class T>
struct SampleTokens {
  Index first[2], last[2];  // a side's tokens that may count. Its mask still decides among them
  Index loudest;            // of the target's loud tokens, or −1
  T loud_norm;              // above which a token is loud
  bool has_real[2], is_mask, masks_differ;
};

// What is known of one pair of layers.
struct PairTokens {
  bool has_massive;
  bool shares_tokens;  // x has the target's tokens, and so loses the same ones
};

template <class T>
struct TokenWork : TokenChoice {
  Index widest;
  SampleTokens<T>* sample_tokens;
  PairTokens* pair_tokens;
  T* norms;    // (pairs, samples, lengths[1]): zero for a token that its sample's median leaves out
  T* weights;  // (pairs, widest): each coordinate's votes, and then 1 for the few that have most

  TokenWork(Arena& arena, const TokenChoice& call) : TokenChoice(call), widest(padded_width(targets)) {
    const Index pairs = targets.count;
    sample_tokens = arena.take<SampleTokens<T>>(pairs * samples);
    pair_tokens = arena.take<PairTokens>(pairs);
    norms = arena.take<T>(outliers > 0 ? pairs * samples * lengths[1] : 0);
    weights = arena.take<T>(pairs * widest);
  }

  FK_INLINE Index longest() const { return greater(lengths[0], lengths[1]); }
  FK_INLINE SampleTokens<T>& of(Index pair, Index sample) const { return sample_tokens[pair * samples + sample]; }
  FK_INLINE T* norms_of(Index pair, Index sample) const { return norms + (pair * samples + sample) * lengths[1]; }
  FK_INLINE bool* flags_of(int side, Index pair, Index sample) const {
    return flags[side] + (pair * samples + sample) * lengths[side];
  }
  FK_INLINE float mask(int side, Index sample, Index token) const {
    return masks[side] ? masks[side][sample * lengths[side] + token] : 1;
  }

  // body(one token of a target, of the right type)
  template <class Body>
  FK_DEVICE auto with_token(Index pair, Index sample, Index token, Body body) const {
    const Layer& layer = targets.of[pair];
    return with_format<T>(layer.format, [&](auto element) {
      return body(static_cast<const decltype(element)*>(layer.input) + (sample * lengths[1] + token) * layer.width);
    });
  }
};

// A task is one token of a target. One that is zero or not finite sets no median, and is never massive.
struct MeasureTokens {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const TokenWork<T>& work, Index pair, Index task) {
    const Index sample = task / work.lengths[1], token = task % work.lengths[1];
    const Index width = work.mask(1, sample, token) != 0 ? work.targets.of[pair].width : 0;
    const T norm = std::sqrt(work.with_token(pair, sample, token, [&](const auto* row) {
      return sum_row<T>(group, row, width, [](auto values, Index) { return values * values; });
    }));
    if (group.leads()) work.norms_of(pair, sample)[token] = norm < INFINITY ? norm : 0;
  }
};

// A task is one sample.
struct ReadSamples {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const TokenWork<T>& work, Index pair, Index sample) {
    SampleTokens<T> found{};
    found.is_mask = true, found.loudest = -1;
    FK_UNROLL(2)
    for (int side = 0; side < 2; ++side) read_mask(group, work, sample, side, found);
    if (work.masks[0] && work.masks[1] && work.lengths[0] == work.lengths[1]) {
      found.masks_differ = count_where(group, work.lengths[0], [&](Index token) {
        return (work.mask(0, sample, token) != 0) != (work.mask(1, sample, token) != 0);
      });
    }
    if (work.outliers > 0) find_loudest(group, work, work.norms_of(pair, sample), found);
    if (group.leads()) work.of(pair, sample) = found;
  }

 private:
  template <class Group, class T>
  static FK_DEVICE void read_mask(Group group, const TokenWork<T>& work, Index sample, int side,
                                  SampleTokens<T>& found) {
    const Index length = work.lengths[side];
    const auto mask = [&](Index token) { return work.mask(side, sample, token); };
    const auto is_real = [&](Index token) { return mask(token) != 0; };
    const Index real = count_where(group, length, is_real);
    found.has_real[side] = real;
    found.is_mask &= real == count_where(group, length, [&](Index token) { return mask(token) == 1; });
    Index first = 0, last = real > work.skip_first ? length - 1 : -1;
    if (last >= 0 && (work.skip_first || work.pool == Pool::first)) {
      const auto place = [&](Index token) { return static_cast<double>(is_real(token) ? token : length); };
      first = static_cast<Index>(number_of_rank<double>(group, length, work.skip_first, place));
    }
    if (last >= 0 && work.pool == Pool::first) last = first;
    if (last >= 0 && work.pool == Pool::last) first = last = last_where(group, length, is_real);
    found.first[side] = first, found.last[side] = last;
  }

  template <class Group, class T>
  static FK_DEVICE void find_loudest(Group group, const TokenWork<T>& work, const T* all_norms,
                                     SampleTokens<T>& found) {
    const Index length = greater<Index>(found.last[1] + 1 - found.first[1], 0);
    const T *norms = all_norms + found.first[1], outliers = static_cast<T>(work.outliers);
    T largest = 0;
    group.each(length, [&](Index token) { largest = greater(largest, norms[token]); });
    largest = group.largest(largest);
    // The loudest token is loud if the median is among those that it is loud beside.
    const Index counted = count_where(group, length, [&](Index token) { return norms[token] > 0; });
    const Index quiet =
        count_where(group, length, [&](Index token) { return norms[token] > 0 && outliers * norms[token] < largest; });
    if (!counted || quiet <= (counted - 1) / 2) return;
    const Index middle = length - counted + (counted - 1) / 2;
    found.loud_norm = outliers * number_of_rank<T>(group, length, middle, [&](Index token) { return norms[token]; });
    const auto is_loudest = [&](Index from_end) { return norms[length - 1 - from_end] == largest; };
    found.loudest = found.last[1] - last_where(group, length, is_loudest);
  }
};

// One task for each pair of layers.
struct JoinSamples {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const TokenWork<T>& work, Index pair, Index) {
    const auto any = [&](auto test) {
      return count_where(group, work.samples, [&](Index sample) { return test(work.of(pair, sample)); }) > 0;
    };
    const bool masks_differ = any([](const auto& sample) { return sample.masks_differ; });
    bool is_sound = !any([](const auto& sample) { return !sample.is_mask; });
    is_sound &= !(masks_differ && work.pool == Pool::tokens);
    for (int side = 0; side < 2; ++side) {
      is_sound &= !work.masks[side] || any([&](const auto& sample) { return sample.has_real[side]; });
    }
    const bool has_massive = any([](const auto& sample) { return sample.loudest >= 0; }) && elect(group, work, pair);
    if (!group.leads()) return;
    work.pair_tokens[pair] = {has_massive, work.lengths[0] == work.lengths[1] && !masks_differ};
    if (pair == 0) *work.soundness = is_sound ? 1 : NAN;
  }

 private:
  // Chooses the few coordinates, and says whether they have most of the votes. Those that tie share the last places.
  template <class Group, class T>
  static FK_DEVICE bool elect(Group group, const TokenWork<T>& work, Index pair) {
    const Index width = work.targets.of[pair].width, few = width / kCoordinatesForOneMassive;
    T* votes = work.weights + pair * work.widest;
    if (!few) return false;
    group.template each_pack<T>(width, [&](Index k) {
      Packed<Group, T> sums{};
      for (Index sample = 0; sample < work.samples; ++sample) {
        const Index token = work.of(pair, sample).loudest;
        if (token < 0) continue;
        const auto unit = work.with_token(pair, sample, token, [&](const auto* row) {
          return group.load(row + k, width - k) * (1 / work.norms_of(pair, sample)[token]);
        });
        sums = sums + unit * unit;
      }
      group.store_padded(votes + k, sums);
    });
    group.publish();
    const T least = number_of_rank<T>(group, width, width - few, [&](Index k) { return votes[k]; });
    const T places_left = few - count_where(group, width, [&](Index k) { return votes[k] > least; });
    const T tied_weight = places_left / count_where(group, width, [&](Index k) { return votes[k] == least; });
    T margin = 0;
    group.each(width, [&](Index k) {
      const T weight = votes[k] > least ? 1 : votes[k] == least ? tied_weight : 0;
      margin += (2 * weight - 1) * votes[k];
      votes[k] = weight;
    });
    return group.sum(margin) > 0;
  }
};

// A task is one place in one sample, on both sides.
struct FlagTokens {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const TokenWork<T>& work, Index pair, Index task) {
    const Index sample = task / work.longest(), token = task % work.longest();
    const SampleTokens<T>& known = work.of(pair, sample);
    const auto is_real = [&](int side) {
      return token >= known.first[side] && token <= known.last[side] && work.mask(side, sample, token) != 0;
    };
    const bool is_massive = work.pair_tokens[pair].has_massive && known.loudest >= 0 && is_real(1) &&
                            holds_massive(group, work, pair, sample, token);
    if (!group.leads()) return;
    bool is_kept = true;
    for (int side = 0; side < 2; ++side) {
      if (token >= work.lengths[side]) continue;
      const bool is_dropped = is_massive && (side == 1 || work.pair_tokens[pair].shares_tokens);
      is_kept &= work.flags_of(side, pair, sample)[token] = is_real(side) && !is_dropped;
    }
    if (work.pool == Pool::tokens) work.keep[pair * work.samples * work.longest() + task] = is_kept;
  }

 private:
  template <class Group, class T>
  static FK_DEVICE bool holds_massive(Group group, const TokenWork<T>& work, Index pair, Index sample, Index token) {
    const T norm = work.norms_of(pair, sample)[token], *weights = work.weights + pair * work.widest;
    if (norm <= work.of(pair, sample).loud_norm) return false;
    const T in_few = work.with_token(pair, sample, token, [&](const auto* row) {
      return sum_row<T>(group, row, work.targets.of[pair].width,
                        [&](auto values, Index k) { return values * values * group.load_padded(weights + k); });
    });
    return in_few > norm * norm / 2;
  }
};

// A task is one sample, which needs a token on each side that has any.
struct KeepSamples {
  template <class Group, class T>
  static FK_DEVICE void run(Group group, const TokenWork<T>& work, Index pair, Index sample) {
    bool is_kept = true;
    for (int side = 0; side < 2; ++side) {
      const bool* flags = work.flags_of(side, pair, sample);
      const Index length = work.lengths[side];
      is_kept &= !length || count_where(group, length, [&](Index token) { return flags[token]; });
    }
    if (group.leads()) work.keep[pair * work.samples + sample] = is_kept;
  }
};

template <class Runner, class T>
void queue_token_choice(const Runner& runner, const TokenWork<T>& work) {
  const Index pairs = work.targets.count;
  if (work.outliers > 0) runner.template rows<MeasureTokens>(work, pairs, work.samples * work.lengths[1]);
  runner.template wholes<ReadSamples>(work, pairs, work.samples);
  runner.template wholes<JoinSamples>(work, pairs, 1);
  runner.template rows<FlagTokens>(work, pairs, work.samples * work.longest());
  if (work.pool != Pool::tokens) runner.template rows<KeepSamples>(work, pairs, work.samples);
}

}  // namespace fk::FK_PATH
