"""The benchmarks' one table, and its plot."""

import platform
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fastkernels import engine
from url_models.evaluation.tables import MISSING, Table


@dataclass
class Row:
    """Times are seconds. `others` has the contenders that are neither ours nor the baseline."""

    work: str
    device: str
    ours: float
    baseline: float | None = None
    baseline_name: str = "eager"
    floor: float | None = None
    target: float | None = None
    memory: int | None = None
    baseline_memory: int | None = None
    error: float | None = None
    others: dict = field(default_factory=dict)
    remark: str = ""
    sweep: tuple | None = None  # (n, d)

    def verdict(self):
        if self.target is None:
            return MISSING
        met = self.baseline / self.ours >= self.target or (self.floor and self.ours <= 1.3 * self.floor)
        return f"{self.target:g}× {'met' if met else 'MISSED'}"

    def cells(self):
        memory = " / ".join(_number(each / 1e6) for each in (self.memory, self.baseline_memory) if each is not None)
        others = [f"{name} {_number(1e3 * seconds)}" for name, seconds in self.others.items()]
        return [
            self.work if self.device == "cpu" else f"{self.work} [{self.device}]",
            _number(1e3 * self.ours),
            f"{_number(1e3 * self.baseline)} {self.baseline_name}" if self.baseline else MISSING,
            f"{_number(self.baseline / self.ours)}×" if self.baseline else MISSING,
            self.verdict(),
            f"{self.floor / self.ours:.0%}" if self.floor else MISSING,
            memory or MISSING,
            MISSING if self.error is None else f"{self.error:.0e}",
            "; ".join(filter(None, [*others, self.remark])) or MISSING,
        ]


def _number(value):
    return f"{value:,.{0 if value >= 100 else 1 if value >= 3 else 2}f}"


def hardware(rates):
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = f"{model[1] if model else platform.machine()}, {engine.cpu_path()}, {torch.get_num_threads()} threads"
    names = [torch.cuda.get_device_name(device) if device.type == "cuda" else processor for device in rates]
    devices = [f"{name}, {rate / 1e9:,.0f} GFLOP/s at best" for name, rate in zip(names, rates.values(), strict=True)]
    return "; ".join([*devices, f"torch {torch.__version__}"])


def render(rows, rates):
    header = ["Work", "Ours, ms", "Baseline, ms", "Ratio", "Target", "Floor / ours", "Peak MB, ours / eager", "Error"]
    return Table(hardware(rates), [*header, "Others, ms"], [row.cells() for row in rows], []).markdown()


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    time, memory = figure.subplots(1, 2, sharex=True)
    swept = sorted((row for row in rows if row.sweep), key=lambda row: row.sweep)
    for number, (device, d) in enumerate(sorted({(row.device, row.sweep[1]) for row in swept})):
        line = [row for row in swept if (row.device, row.sweep[1]) == (device, d)]
        n, style = [row.sweep[0] for row in line], {"color": f"C{number}", "markersize": 4}
        time.loglog(n, [1e3 * row.ours for row in line], "o-", label=f"fastkernels, d = {d}, {device}", **style)
        time.loglog(n, [1e3 * row.baseline for row in line], "s--", label=f"PyTorch, d = {d}, {device}", **style)
        memory.loglog(n, [row.memory / 1e6 for row in line], "o-", **style)
        memory.loglog(n, [row.baseline_memory / 1e6 for row in line], "s--", **style)
    for axes, label in ((time, "Milliseconds"), (memory, "Peak MB")):
        axes.set(xlabel="Rows, n", ylabel=label)
        axes.grid(alpha=0.3)
    figure.suptitle("RBF CKA with the median heuristic, forward and backward")
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
