import copy
import math
import os
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import fastkernels as fk
from bench import table, timing

RECORDS = []  # pytest-benchmark's own
STARTED = time.monotonic()
BASELINES = ("eager", "compiled", "batched", "widened")


def pytest_addoption(parser):
    parser.addoption("--figures", type=Path, help="a folder for the table and its plot")
    parser.addoption("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.addoption("--minutes", type=float, default=math.inf, help="start no row after so many")
    parser.addoption("--rehearse", action="store_true", help="run a GPU's rows on the CPU too, at a 32nd of their size")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (not item.get_closest_marker("first"), not item.get_closest_marker("headline")))


def pytest_runtest_setup(item):
    if time.monotonic() - STARTED > 60 * item.config.getoption("--minutes", math.inf):
        pytest.skip("past --minutes")


def rows_so_far():
    return table.rows_from([record.as_dict(include_data=False) for record in RECORDS if record])


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if rows := rows_so_far():
        terminalreporter.section("fastkernels against PyTorch")
        terminalreporter.write_line(table.render(rows))
        if folder := config.getoption("--figures", None):
            table.write_figures(rows, folder)


@pytest.fixture(params=["cpu", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))])
def device(request):
    torch.manual_seed(0)
    device = torch.device(request.param)
    if (
        device.type != "cuda"
        and request.node.get_closest_marker("gpu")
        and not request.config.getoption("--rehearse", False)
    ):
        pytest.skip("needs a GPU")
    with fk.use_backend("native"):
        yield device


@pytest.fixture
def sized(device):
    """A size for a GPU, or for its rehearsal."""
    return lambda size: size if device.type == "cuda" else max(4, size // 32)


class Precision(NamedTuple):
    name: str
    dtype: torch.dtype
    bounds: tuple[float, float]  # on the errors of ours and of the baselines

    def autocast(self, device):
        return torch.autocast(device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


@pytest.fixture
def precision(request, device):
    """float32, TF32 or bfloat16: for us and for the baseline alike."""
    if request.param == "TF32" and device.type != "cuda":
        pytest.skip("needs a GPU")
    switch = torch.backends.cuda.matmul
    previous, switch.fp32_precision = switch.fp32_precision, "tf32" if request.param == "TF32" else "ieee"
    dtype = torch.bfloat16 if request.param == "bfloat16" else torch.float32
    yield Precision(request.param, dtype, (1e-4, 0.02) if request.param == "float32" else (1e-2, math.inf))
    switch.fp32_precision = previous


@pytest.fixture
def open_row(benchmark, device, request):
    """Gives a benchmark for each contender, in the row's group. `facts` are kept with ours, for the table."""

    def open_row(work, names, baselines=BASELINES, flops=None, dtype=torch.float32, **facts):
        benchmark.group = work if device.type == "cpu" else f"{work} [{device}]"
        benchmarks = {name: benchmark if name == "ours" else copy.copy(benchmark) for name in names}
        for name, contender in benchmarks.items():
            contender.name, contender.fullname = f"{contender.name}: {name}", f"{contender.fullname}: {name}"
            contender.extra_info = {"contender": name, "baseline": name in baselines}
        facts |= {"hardware": table.hardware(device), "rate": timing.product_rate(device, dtype), "flops": flops}
        facts["format"] = str(dtype).removeprefix("torch.")
        benchmark.extra_info |= facts
        opened.extend(benchmarks.values())
        return benchmarks

    opened = []
    yield open_row
    if all(measured.stats for measured in opened):
        RECORDS.extend(measured.stats for measured in opened)
    if (folder := request.config.getoption("--figures", None)) and RECORDS:  # a run that is cut short keeps its rows
        table.write_table(rows_so_far(), folder)


@pytest.fixture
def compiled(request):
    """torch.compile for one fixed shape, or None."""
    torch.compiler.reset()
    return None if request.config.getoption("--no-compile", False) else lambda work: torch.compile(work, dynamic=False)


@pytest.fixture
def compare(device, open_row):
    """Times the contenders, one of which is "ours". The row's baseline is the fastest of those in `baselines`.

    Errors are relative to how far `exact` lies from `start`. `bounds` has the most that ours and the others may be off.
    """

    def run(work, contenders, *, exact=None, start=0, bounds=(1e-4, 0.02), budget=3.0, memory=True, **facts):
        contenders = {name: contender for name, contender in contenders.items() if contender}
        benchmarks = open_row(work, contenders, **facts)
        for name, benchmark in benchmarks.items():
            if exact is not None and name in ("ours", "literal", *BASELINES):
                error = (contenders[name]() - exact).norm() / (exact - start).norm()
                # Under autocast a baseline may give NaN. Its bound is then infinite, and ours never is.
                benchmark.extra_info["error"] = float(error.nan_to_num(math.inf, math.inf))
                assert benchmark.extra_info["error"] <= bounds[name != "ours"], name
        warm = [name for name, benchmark in benchmarks.items() if "error" in benchmark.extra_info]
        timing.take_turns(benchmarks, contenders, device, budget, warm)
        for name in contenders.keys() & {"ours", "eager", "batched", "widened"} if memory else ():
            benchmarks[name].extra_info["memory"] = timing.peak_bytes(contenders[name], device)
        return benchmarks

    return run


@pytest.fixture
def real_data():
    if not os.environ.get("URL_MODELS_DATA"):
        pytest.skip("URL_MODELS_DATA does not name a folder of real images")
    return Path(os.environ["URL_MODELS_DATA"])
