"""The memory that each head adds as it fits and predicts, on Linux: `python scripts/head_memory.py`."""

import multiprocessing
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import url_models as um
from url_models.evaluation.tables import Table

HEADS = ["whitened", "ncc", "pa", "mokd", "ssl-hsic", "mahalanobis", "logistic", "svm", "knn", "sur"]


class Job(NamedTuple):
    classes: int = 50
    shots: int = 10
    width: int = 512
    queries: int = 500


JOBS = {
    "Usual": Job(),
    "500 classes": Job(classes=500),
    "100 shots": Job(shots=100),
    "Width 5,120": Job(width=5120),
    "5,000 queries": Job(queries=5000),
    "1,200 classes, 3 shots, width 64": Job(1200, 3, 64, 900),
}


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _fit_and_predict(head: str, job: Job) -> None:
    labels = torch.arange(job.classes * job.shots + job.queries) % job.classes
    rows = torch.randn(job.classes, job.width)[labels] + torch.randn(len(labels), job.width)
    parts = [list(part.chunk(2, 1)) if head == "sur" else part for part in (rows[job.queries :], rows[: job.queries])]
    options = {"steps": 3} if head in ("pa", "mokd", "ssl-hsic", "sur") else {}  # further steps take no more
    um.fit_head(parts[0], labels[job.queries :], head, **options).predict(parts[1])


def _measure(head: str, job: Job) -> float:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    _fit_and_predict(head, Job(4, 5, 8, 4))  # so that imports are not counted
    before = _megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    _fit_and_predict(head, job)
    return _megabytes("VmHWM") - before


def added_megabytes(head: str, job: Job) -> float:
    """The rise of the peak resident set, in a process of its own. The features are counted too."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["url_models", "sklearn.svm", "sklearn.linear_model", "torch._dynamo"])
    with context.Pool(1) as pool:
        return pool.apply(_measure, (head, job))


if __name__ == "__main__":
    found = [[head, *(f"{added_megabytes(head, job):,.0f}" for job in JOBS.values())] for head in HEADS]
    print(Table("Added memory in MB", ["Head", *JOBS], found, []).markdown())
