"""Interleaved timing, the best matrix-product rate, and peak memory."""

import statistics
import time
from functools import cache
from itertools import accumulate

import torch

import fastkernels as fk
from fastkernels import engine

TURN_SECONDS = 0.2  # long enough that most calls find the caches as a loop of their own would


def _finish(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_for(work, device):
    _finish(device)
    started = time.perf_counter()
    work()
    _finish(device)
    return time.perf_counter() - started


def interleaved(contenders, device, budget=3.0):
    """Median seconds per call. They take turns, so that a change in the machine's speed falls on all alike."""
    for work in contenders.values():
        work()
    first = {name: seconds_for(work, device) for name, work in contenders.items()}
    calls = {name: max(1, int(TURN_SECONDS / seconds)) for name, seconds in first.items()}
    rounds = int(budget / sum(first[name] * calls[name] for name in first))
    times = {name: [] for name in contenders}
    for _ in range(max(3, rounds)):
        for name, work in contenders.items():
            times[name] += [seconds_for(work, device) for _ in range(calls[name])]
    return {name: statistics.median(each) for name, each in times.items()}


@cache
def best_rate(device):
    """FLOP/s: the best of torch's product and our own Gram product, over a few shapes and many tries."""
    rates = []
    for n, d in [(8192, 8192)] if device.type == "cuda" else [(768, 768), (1536, 1536), (2048, 512)]:
        x, out = torch.randn(n, d, device=device), torch.empty(n, n, device=device)
        rates += [2 * n * n * d / seconds_for(lambda: torch.mm(x, x.T, out=out), device) for _ in range(12)]  # noqa: B023
    x, labels = torch.randn(768, 8192, device=device), torch.arange(768, device=device) % 2
    rates += [x.numel() * len(x) / seconds_for(lambda: fk.hsic(x, labels, kernel="linear"), device) for _ in range(12)]
    return max(rates)


def peak_bytes(work, device):
    """The most that one call holds at once in torch's allocator, from which our workspace comes too."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    vars(engine._workspaces).clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), initial=0))
