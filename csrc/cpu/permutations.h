// A permutation test's sums: Σ_{j<i} K_ij · L_πi,πj for many orders π. Gathers set its pace, so it has one build.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fk {

struct Permutations {
  const float *k, *l;          // (n, n), symmetric
  const std::int16_t* orders;  // (count, n)
  double* sums;                // (count)
  std::int64_t n, count;
};

// Of k[j] · l[order[j]] over j < length. A float sums only eight terms, which bounds the rounding.
// `next` is the row of L that will be needed next. The processor can't foresee it, so it is fetched meanwhile.
inline double gathered_product(const float* k, const float* l, const std::int16_t* order, std::int64_t length,
                               const float* next, std::int64_t n) {
  constexpr int kLanes = 4, kRun = 8 * kLanes, kLine = 16;
  using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));
  double total = 0;
  std::int64_t j = 0, fetched = 0;
  const std::int64_t fetch_per_run = n / (length / kRun + 1) + kLine;
  for (; j + kRun <= length; j += kRun) {
    for (const std::int64_t end = std::min(n, fetched + fetch_per_run); fetched < end; fetched += kLine) {
      __builtin_prefetch(next + fetched);
    }
    Lanes sum{};
#pragma GCC unroll 8
    for (int at = 0; at < kRun; at += kLanes) {
      std::uint32_t places[2];  // two to a load, since loads set the pace. The low half comes first
      __builtin_memcpy(places, order + j + at, sizeof places);
      const float* own = k + j + at;
      sum += Lanes{own[0], own[1], own[2], own[3]} *
             Lanes{l[places[0] & 0xffff], l[places[0] >> 16], l[places[1] & 0xffff], l[places[1] >> 16]};
    }
    total += (sum[0] + sum[1]) + (sum[2] + sum[3]);
  }
  for (; j < length; ++j) total += k[j] * l[order[j]];
  return total;
}

// A thread takes a few orders together, so that each row of K is read from memory once for all of them.
inline void sum_permutations(const Permutations& call, [[maybe_unused]] int threads) {
  constexpr std::int64_t kTogether = 16;
  const std::int64_t n = call.n;
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(dynamic)
#endif
  for (std::int64_t first = 0; first < call.count; first += kTogether) {
    const std::int64_t count = std::min(kTogether, call.count - first);
    const std::int16_t* orders = call.orders + first * n;
    double sums[kTogether] = {};
    for (std::int64_t i = 1; i < n; ++i) {
      for (std::int64_t p = 0; p < count; ++p) {
        const std::int16_t* order = orders + p * n;
        const std::int64_t next = p + 1 < count ? order[n + i] : orders[std::min(i + 1, n - 1)];
        sums[p] += gathered_product(call.k + i * n, call.l + order[i] * n, order, i, call.l + next * n, n);
      }
    }
    std::copy_n(sums, count, call.sums + first);
  }
}

}  // namespace fk
