"""Memory is O(n·d) beyond the tile budget."""

import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys, torch, fastkernels as fk
n, d = map(int, sys.argv[1:3])
x, y = torch.randn(n, d, requires_grad=True), torch.randn(n, d)
call = eval(f"lambda x, y: [{sys.argv[3]}]")
call(x[:500].detach().requires_grad_(), y[:500])
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
call(x, y)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024 - before)
"""
slow = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("n", "d", "call", "limit"),
    [
        (20_000, 64, "fk.cka(x, y).backward()", 200e6),
        pytest.param(50_000, 64, "fk.cka(x, y).backward()", 400e6, marks=slow),
        pytest.param(12_000, 8, "fk.two_sample_test(x, y, scale=1.0)", 250e6, marks=slow),
        pytest.param(20_000, 8, "fk.independence_test(x, y, permutations=99), fk.witness(x, y)", 200e6, marks=slow),
        pytest.param(20_000, 1, "fk.independence_test(x, y, given=x + 2 * torch.randn_like(x))", 200e6, marks=slow),
        pytest.param(20_000, 8, "fk.precision_recall(x, y), fk.mutual_knn(x, y)", 200e6, marks=slow),
    ],
)
def test_added_memory(n, d, call, limit):
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM, str(n), str(d), call])) < limit
