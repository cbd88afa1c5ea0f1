// The CPU module, which chooses among the builds of entry.cpp at run time.
#include <string>

#include "common/bindings.h"
#include "cpu/permutations.h"

FK_DECLARE_ENTRIES(baseline)
#ifdef FK_X86_PATHS
FK_DECLARE_ENTRIES(avx2)
FK_DECLARE_ENTRIES(avx512)
FK_DECLARE_ENTRIES(avx512bf16)
#endif
#ifdef FK_AMX_PATH
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
FK_DECLARE_ENTRIES(amx)
#endif

namespace {

struct Path {
  std::string name;
  fk::Entries entries;
};

#ifdef FK_AMX_PATH
// Whether the processor has AMX for bfloat16, and Linux lets this process use its registers.
bool has_matrix_unit() {
  constexpr unsigned kTilesAndBFloat16 = 1u << 24 | 1u << 22;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, features;
  return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Those that this processor can run. The first is the default.
std::vector<Path> find_paths() {
  std::vector<Path> paths;
#ifdef FK_X86_PATHS
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // all of these have F16C
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    paths.push_back({"avx512", {fk::avx512::dependence, fk::avx512::projection}});
    if (__builtin_cpu_supports("avx512bf16")) {
      // On Intel's cores the bfloat16 dot product is slower than the float one (libxsmm/tpp-mlir, pull request 1025).
      const auto place = __builtin_cpu_is("amd") ? paths.begin() : paths.end();
      paths.insert(place, {"avx512bf16", {fk::avx512bf16::dependence, fk::avx512bf16::projection}});
    }
#ifdef FK_AMX_PATH
    // It has run only against the software model of its instructions, so it is not first.
    if (has_matrix_unit()) paths.push_back({"amx", {fk::amx::dependence, fk::amx::projection}});
#endif
  }
  if (avx2) paths.push_back({"avx2", {fk::avx2::dependence, fk::avx2::projection}});
#endif
  paths.push_back({"baseline", {fk::baseline::dependence, fk::baseline::projection}});
  return paths;
}

}  // namespace

PYBIND11_MODULE(_fastkernels_cpu, module) {
  static const std::vector<Path> paths = find_paths();
  pybind11::list names;
  for (const Path& path : paths) names.append(path.name);
  module.attr("PATHS") = pybind11::tuple(names);
#ifdef _OPENMP
  module.attr("THREADED") = true;
#else
  module.attr("THREADED") = false;
#endif
  fk::define_operations(module, [](const fk::Fields& fields) { return paths.at(fields.get<int>("path")).entries; });
  module.def("permutations", [](const pybind11::dict& dict) {
    const fk::Fields fields(dict);
    const fk::Permutations call{
        fields.get<const float*>("k"), fields.get<const float*>("l"), fields.get<const std::int16_t*>("orders"),
        fields.get<double*>("sums"),   fields.get<std::int64_t>("n"), fields.get<std::int64_t>("count")};
    const int threads = fields.get<int>("threads");
    const pybind11::gil_scoped_release released;
    fk::sum_permutations(call, threads);
  });
}
