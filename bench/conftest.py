import os
from pathlib import Path

import pytest
import torch

import fastkernels as fk
from bench import table, timing

ROWS, RATES = [], {}


def pytest_addoption(parser):
    parser.addoption("--figures", type=Path, help="a folder for the table and its plot")
    parser.addoption("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")


def pytest_terminal_summary(terminalreporter, config):
    if ROWS:
        terminalreporter.section("fastkernels against PyTorch")
        terminalreporter.write_line(text := table.render(ROWS, RATES))
        if folder := config.getoption("--figures", None):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "performance.md").write_text(text + "\n", encoding="utf-8")
            table.plot(ROWS, folder / "performance.png")


@pytest.fixture(params=["cpu", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))])
def device(request):
    torch.manual_seed(0)
    device = torch.device(request.param)
    with fk.use_backend("native"):
        RATES[device] = timing.best_rate(device)
        yield device


@pytest.fixture
def record(device):
    return lambda work, ours, **fields: ROWS.append(table.Row(work, str(device), ours, **fields))


@pytest.fixture
def compiled(request):
    """torch.compile for one fixed shape, or None."""
    torch.compiler.reset()
    return None if request.config.getoption("--no-compile", False) else lambda work: torch.compile(work, dynamic=False)


@pytest.fixture
def compare(device, record):
    """Times the contenders, whose first is ours. The baseline is the faster of `eager` and `compiled`.

    The error is relative to how far `exact` lies from `start`.
    """

    def run(work, contenders, *, exact=None, flops=None, targets=(None, None), start=0, budget=3.0, **fields):
        contenders = {name: each for name, each in contenders.items() if each}
        error = None
        if exact is not None:
            checked = contenders.keys() & {"ours", "eager", "compiled", "literal"}
            errors = {name: float((contenders[name]() - exact).norm() / (exact - start).norm()) for name in checked}
            error = errors["ours"]
            assert error < 1e-4 and max(errors.values()) < 0.02, errors
        times = timing.interleaved(contenders, device, budget)
        ours, baselines = times.pop("ours"), {name: times.pop(name) for name in ("eager", "compiled") if name in times}
        best = min(baselines, key=baselines.get, default=None)
        if best:
            fields |= {"baseline": baselines.pop(best), "baseline_name": best}
            fields["baseline_memory"] = timing.peak_bytes(contenders["eager"], device)
        fields |= {"floor": flops and flops / RATES[device], "target": targets[device.type == "cuda"], "error": error}
        record(work, ours, memory=timing.peak_bytes(contenders["ours"], device), others=baselines | times, **fields)

    return run


@pytest.fixture
def real_data():
    if not os.environ.get("URL_MODELS_DATA"):
        pytest.skip("URL_MODELS_DATA does not name a folder of real images")
    return Path(os.environ["URL_MODELS_DATA"])
