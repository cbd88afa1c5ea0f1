"""Find a causal graph with causal-learn's PC algorithm, on fastkernels' tests. It needs `pip install causal-learn`."""

import numpy as np
from causallearn.search.ConstraintBased.PC import pc
from causallearn.utils.cit import CIT_Base, register_ci_test

import fastkernels as fk


class KernelTest(CIT_Base):
    def __init__(self, data: np.ndarray, **options: object) -> None:
        super().__init__(data, **options)
        self.check_cache_method_consistent("fastkernels", "")

    def __call__(self, x: int, y: int, condition: tuple[int, ...] = ()) -> float:
        given = self.data[:, list(condition)] if len(condition) else None
        return fk.independence_test(self.data[:, x], self.data[:, y], given=given, seed=0).pvalue


register_ci_test("fastkernels", KernelTest)

noise = np.random.default_rng(0).normal(size=(4, 2000))
rain, sprinkler = noise[:2]
wet = np.abs(rain) + np.tanh(2 * sprinkler) + 0.5 * noise[2]  # uncorrelated with the rain, though it depends on it
slippery = np.tanh(wet) + 0.3 * noise[3]
columns = {"rain": rain, "sprinkler": sprinkler, "wet": wet, "slippery": slippery}
graph = pc(np.stack(list(columns.values()), 1), 0.01, "fastkernels", node_names=list(columns), show_progress=False)
edges = sorted(map(str, graph.G.get_graph_edges()))
print(*edges, sep="\n")
