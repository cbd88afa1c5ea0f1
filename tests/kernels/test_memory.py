"""Memory is O(n·d) beyond the tile budget."""

import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys, torch, fastkernels as fk
x, y = torch.randn(int(sys.argv[1]), 64, requires_grad=True), torch.randn(int(sys.argv[1]), 64)
fk.cka(x[:500], y[:500]).backward()
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
fk.cka(x, y).backward()
assert x.grad.isfinite().all()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024 - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("n", "limit"), [(20_000, 200e6), pytest.param(50_000, 400e6, marks=pytest.mark.slow)])
def test_added_memory(n, limit):
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM, str(n)])) < limit
