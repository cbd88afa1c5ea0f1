"""The benchmarks' one table and its plot, from pytest-benchmark's records: `python -m bench.table RUN.json DIR`."""

import importlib.util
import json
import platform
import re
import sys
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch

from fastkernels._native import engine

MISSING = "–"
HEADER = ["Work", "Ours, ms", "Baseline, ms", "Ratio", "Floor / ours", "Peak MB", "Error", "Others, ms"]


class Contender(NamedTuple):
    name: str
    seconds: float
    facts: dict  # its record's extra_info


class Row(NamedTuple):
    work: str
    ours: Contender
    baseline: Contender | None
    others: list[Contender]

    def fact(self, name):
        """Ours, and then the baseline's or, where it has none, eager PyTorch's."""
        theirs = [contender for contender in (self.baseline, *self.others) if contender and contender.facts["baseline"]]
        return [contender.facts[name] for contender in (self.ours, *theirs) if name in contender.facts][:2]

    def cells(self, rate):
        ours, baseline, flops = self.ours.seconds, self.baseline, self.ours.facts["flops"]
        others = [f"{other.name} {_number(1e3 * other.seconds)}" for other in self.others]
        return [
            self.work,
            _number(1e3 * ours),
            f"{_number(1e3 * baseline.seconds)} {baseline.name}" if baseline else MISSING,
            f"{_number(baseline.seconds / ours)}×" if baseline else MISSING,
            f"{flops / rate / ours:.0%}" if flops else MISSING,
            " / ".join(_number(size / 1e6) for size in self.fact("memory")) or MISSING,
            " / ".join(f"{error:.0e}" for error in self.fact("error")) or MISSING,
            "; ".join(filter(None, [*others, self.ours.facts.get("remark")])) or MISSING,
        ]


def rows_from(records):
    rows = []
    for work, group in groupby(records, lambda record: record["group"]):
        found = {}
        for record in group:
            facts = record["extra_info"]  # a baseline that is timed on a part of the work says how much more there is
            seconds = record["stats"]["median"] * facts.get("times", 1)
            found[facts["contender"]] = Contender(facts["contender"], seconds, facts)
        baselines = [contender for contender in found.values() if contender.facts["baseline"]]
        baseline = min(baselines, key=lambda contender: contender.seconds, default=None)
        ours = found.pop("ours")
        rows.append(Row(work, ours, baseline, [contender for contender in found.values() if contender is not baseline]))
    return rows


def _number(value):
    return f"{value:,.{0 if value >= 100 else 1 if value >= 3 else 2}f}"


def hardware(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device) + (" with TF32" if engine.allows_tf32() else "")
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {engine.cpu_path()}, {torch.get_num_threads()} threads"


def render(rows):
    rates = defaultdict(lambda: defaultdict(float))  # the best of the whole run, for each machine and format
    for facts in (row.ours.facts for row in rows):
        best = rates[facts["hardware"]]
        best[facts["format"]] = max(best[facts["format"]], facts["rate"])
    title = [
        f"{name}, at best "
        + " and ".join(f"{rate / 1e9:,.0f} GFLOP/s in {precision}" for precision, rate in best.items())
        for name, best in rates.items()
    ]
    cells = [row.cells(rates[row.ours.facts["hardware"]][row.ours.facts["format"]]) for row in rows]
    lines = [f"| {' | '.join(line)} |" for line in (HEADER, ["---", *["--:"] * (len(HEADER) - 2), "---"], *cells)]
    return "\n".join(["; ".join([*title, f"torch {torch.__version__}"]), "", *lines])


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    time, memory = figure.subplots(1, 2, sharex=True)
    points = sorted((*row.ours.facts["sweep"], row) for row in rows if "sweep" in row.ours.facts)
    for number, ((device, d), line) in enumerate(groupby(points, lambda point: point[:2])):
        *_, n, line = zip(*line, strict=True)
        style = {"color": f"C{number}", "markersize": 4}
        time.loglog(n, [1e3 * row.ours.seconds for row in line], "o-", label=f"fastkernels, d = {d}, {device}", **style)
        time.loglog(
            n, [1e3 * row.baseline.seconds for row in line], "s--", label=f"PyTorch, d = {d}, {device}", **style
        )
        for side, marks in enumerate(("o-", "s--")):
            memory.loglog(n, [row.fact("memory")[side] / 1e6 for row in line], marks, **style)
    for axes, label in ((time, "Milliseconds"), (memory, "Peak MB")):
        axes.set(xlabel="Rows, n", ylabel=label)
        axes.grid(alpha=0.3)
    figure.suptitle("RBF CKA with the median heuristic, forward and backward")
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def write_table(rows, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "performance.md").write_text(render(rows) + "\n", encoding="utf-8")


def write_figures(rows, folder):
    write_table(rows, folder)
    if importlib.util.find_spec("matplotlib") and any("sweep" in row.ours.facts for row in rows):
        plot(rows, folder / "performance.png")


if __name__ == "__main__":
    write_figures(rows_from(json.loads(Path(sys.argv[1]).read_bytes())["benchmarks"]), Path(sys.argv[2]))
