"""Which column did best on a domain, by how much, and whether that could be chance."""

import math
from typing import NamedTuple

import numpy as np

from url_models.evaluation.results import Results, interval
from url_models.evaluation.summary import are_paired, is_comparable

LEVEL = 0.05


class Win(NamedTuple):
    best: str
    runner_up: str
    lead: dict[str, float]  # its mean and 95% interval, in points
    p_value: float  # the greatest against any other column, so a significant winner has beaten them all


def win_on(results: Results, domain: str) -> Win | None:
    entries = results["domains"][domain]
    if len(entries) < 2 or not is_comparable(results, domain):
        return None
    best, *others = sorted(entries, key=lambda name: -entries[name]["mean"])
    leads, p_values = zip(*(_lead(results, domain, best, other) for other in others), strict=True)
    return Win(best, others[0], leads[0], max(p_values))


def _lead(results: Results, domain: str, method: str, other: str) -> tuple[dict[str, float], float]:
    """Return the difference, and its two-sided t-test: paired, or else with the smaller sample's degrees of freedom."""
    from scipy.special import stdtr

    ours, theirs = (results["domains"][domain][name] for name in (method, other))
    samples = [ours["episodes"], theirs["episodes"]]
    if are_paired(results, domain, method, other):
        samples = [np.subtract(*samples)]
    mean, freedom = ours["mean"] - theirs["mean"], min(map(len, samples)) - 1
    lead = {"mean": mean, "ci95": math.hypot(*(interval(own)["ci95"] for own in samples if len(own)))}
    if freedom < 1 or mean <= 0:
        return lead, 1.0
    error = sum(np.var(own, ddof=1) / len(own) for own in samples) ** 0.5
    return lead, float(2 * stdtr(freedom, -mean / max(error, 1e-9)))
