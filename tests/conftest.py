import importlib.util
import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import fastkernels as fk
from fastkernels._native import engine
from tests import native_builds
from tests.cuda import emulator

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

GPUS = [f"gpu{number}-cuda" for number in range(torch.cuda.device_count())]
TARGETS = [
    *engine.load_module("cpu").PATHS,
    *native_builds.SOFTWARE_PATHS,
    "emulated-cuda",
    "emulated-library",
    *GPUS,
    *(f"{gpu}-library" for gpu in GPUS),
]
# Software models are slow, so these files' second pass over the emulation waits for --slow, as the CPU's models do.
MANY_CASES = {"test_golden.py", "test_statistics.py", "test_edge_cases.py", "test_error_bounds.py"}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes or download a model")
    parser.addoption("--stand-in", action="store_true", help="run the tests of url_models as if beside a GPU")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by these marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        is_second_pass = item.path.name in MANY_CASES and "emulated-library" in item.name
        if is_second_pass or any(path in item.name for path in native_builds.SOFTWARE_PATHS):
            item.add_marker(pytest.mark.slow)
        if "slow" in item.keywords and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))
        needed = [name for mark in item.iter_markers("needs") for name in mark.args]
        if missing := [name for name in needed if not importlib.util.find_spec(name)]:
            item.add_marker(pytest.mark.skip(reason=f"needs {', '.join(missing)}"))


@pytest.fixture(autouse=True)
def native_and_seeded():
    torch.manual_seed(0)
    with fk.use_backend("native"):
        yield


def drawing_on_the_cpu(draw):
    """A GPU's generator gives other numbers for the same seed, which no tolerance here has been checked on."""

    def drawn(*arguments, device=None, requires_grad=False, **options):
        like = arguments[0] if arguments and isinstance(arguments[0], torch.Tensor) else torch.empty(0)
        return draw(*arguments, device="cpu", **options).to(device or like.device).requires_grad_(requires_grad)

    return drawn


@pytest.fixture(autouse=bool(GPUS))
def as_on_the_cpu(request, monkeypatch):
    """A test on a GPU gets the inputs that it has on the CPU, and convolutions in full float32."""
    if "gpu" in request.node.name:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        for name in ("randn", "rand", "randint", "randperm", "randn_like", "rand_like"):
            monkeypatch.setattr(torch, name, drawing_on_the_cpu(getattr(torch, name)))


@pytest.fixture
def poisoned(monkeypatch):
    """Workspaces and outputs start as NaN, so reading what was never written shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned_empty(self, *shape, **options):
        tensor = new_empty(self, *shape, **options)
        return tensor.fill_(math.nan if tensor.is_floating_point() else -(1 << 5 * tensor.itemsize))

    monkeypatch.setattr(engine, "workspace", lambda size, on: torch.full((size,), 255, dtype=torch.uint8, device=on))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned_empty)


@pytest.fixture
def emulated(monkeypatch, poisoned):
    return emulator.load().install(monkeypatch)


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch, poisoned):
    """Each set of kernels that can run here. New tensors are made on its device."""
    name = request.param.removesuffix("-library")
    if name != request.param:  # every product goes to the library, however small
        monkeypatch.setattr(engine, "LIBRARY_WORK", -math.inf)
    if name.startswith("emulated"):
        request.getfixturevalue("emulated")
    elif name in native_builds.SOFTWARE_PATHS:
        monkeypatch.delenv("FASTKERNELS_CPU", raising=False)
        monkeypatch.setattr(engine, "load_module", lambda device_type: native_builds.software_path(name))
        monkeypatch.setattr(engine, "module_for", lambda device: native_builds.software_path(name))
    elif name not in GPUS:
        monkeypatch.setenv("FASTKERNELS_CPU", name)
    with torch.device(f"cuda:{GPUS.index(name)}" if name in GPUS else "cpu"):
        yield request.param


@pytest.fixture(params=["kept", "recomputed"])
def tiles(request, monkeypatch):
    if request.param == "recomputed":
        monkeypatch.setattr(engine, "TILE_BUDGET", {"cpu": 0, "cuda": 0})


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    """Each real device."""
    return torch.device("cpu" if request.param == "cpu" else f"cuda:{GPUS.index(request.param)}")


@pytest.fixture(scope="session")
def golden():
    return lambda name: json.loads((Path(__file__).parent / "golden" / f"{name}.json").read_text())


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("URL_MODELS_DATA"):
        pytest.skip("URL_MODELS_DATA does not name a folder of real images")
    return Path(os.environ["URL_MODELS_DATA"])


@pytest.fixture(scope="module")
def chromium():
    from selenium import webdriver

    if not all(map(shutil.which, ("chromium", "chromedriver"))):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "window-size=1280,900", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver
