"""Every method, trained and evaluated at small scale on paired episodes: python scripts/methods.py DATA OUT

DATA holds the image folders omniglot, quickdraw, fruits360 and fashion_mnist. Run it again to carry on.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean

import url_models as um
from url_models.evaluation.results import merged
from url_models.evaluation.summary import mean_of, paired_difference
from url_models.evaluation.tables import Table
from url_models.methods.registry import METHODS, TRAINABLE

SEEN, UNSEEN = ("omniglot", "quickdraw", "fruits360"), ("fashion_mnist",)
NETWORK = {"backbone": "conv4", "image_size": 28}
ON_FROZEN_MDL = ("cnaps", "cnaps:generator=autoregressive", "cnaps:norm=task", "simple-cnaps", "tri-m")
FROM_SCRATCH = ("protonet-euclidean", "proto-maml", "alfa", "flute", "finetune-linear")
ON_TEACHERS = ("urt", "sur")
LEFT_OUT = ("auto", "lora")  # conv4 has no linear layer for lora to adapt
WITHOUT_TRAINING = [name for name in METHODS if name not in (*TRAINABLE, *ON_TEACHERS, *LEFT_OUT)]
BASELINE = "MDL: ncc"


def timed(times: Path, name: str, work: Callable[[], object]) -> None:
    """Keeps the seconds of work that finished in one go, which a second run of the script skips."""
    seconds = json.loads(times.read_text()) if times.exists() else {}
    if name not in seconds:
        started = time.perf_counter()
        work()
        times.write_text(json.dumps(seconds | {name: time.perf_counter() - started}))


def table(runs: dict[str, dict], training: dict[str, float]) -> Table:
    results, rows = merged(runs), []
    for run, found in runs.items():
        for method in found["domains"][SEEN[0]]:
            entries = [entries[method] for entries in found["domains"].values()]
            gain = paired_difference(results, f"{run}: {method}", BASELINE)
            seconds = mean(task["seconds_per_episode"][method] for task in found["tasks"].values())
            cells = [f"{entry['mean']:.1f}" for entry in (*entries, mean_of(entries))]
            minutes = f"{training[method] / 60:.1f}" if method in training else "–"
            label = run if run in ("MDL", "Teachers") else "MDL" if run in ON_FROZEN_MDL else "Its own"
            rows.append(
                [method, label, *cells, f"{gain['mean']:+.1f} ± {gain['ci95']:.1f}", minutes, f"{1e3 * seconds:.0f}"]
            )
    header = ["Method", "Backbone", *SEEN, *UNSEEN, "Mean", "Minus ncc", "Training, min", "Episode, ms"]
    return Table("Ten ways, five shots", header, rows, [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--episodes", type=int, default=30)
    parser.add_argument("--steps", type=int, help="for every training, in place of its own default")
    given = parser.parse_args()
    out, times = given.out, given.out / "seconds.json"
    for name in (*SEEN, *UNSEEN):
        timed(times, f"store {name}", partial(um.prepare, given.data / name, out / "stores" / name, image_size=28))
    seen, tested = [out / "stores" / name for name in SEEN], [out / "stores" / name for name in (*SEEN, *UNSEEN)]

    def train(name: str, data: list[Path], **options: object) -> Path:
        options["steps"] = given.steps or options.get("steps")
        timed(times, name, partial(um.train, data, folder := out / name.replace(":", "-"), **options))
        return folder

    def evaluate(name: str, backbone: Path, methods: list[str]) -> dict:
        path, shape = out / f"{name.replace(':', '-')}.json", {"episodes": given.episodes, "ways": 10, "shots": 5}
        timed(times, f"evaluate {name}", partial(um.evaluate, backbone, tested, methods, out=path, **shape))
        return json.loads(path.read_text())

    mdl = train("MDL", seen, steps=1500, batch_size=32, **NETWORK)
    teachers = [train(domain.name, [domain], steps=750, **NETWORK) for domain in seen]
    runs = {"MDL": evaluate("MDL", mdl, WITHOUT_TRAINING)}
    runs["Teachers"] = evaluate("Teachers", train("urt", seen, method="urt", backbone=teachers), ["ncc", *ON_TEACHERS])
    for method in (*ON_FROZEN_MDL, *FROM_SCRATCH):
        start = {"backbone": mdl} if method in ON_FROZEN_MDL else NETWORK
        runs[method] = evaluate(method, train(method, seen, method=method, **start), [method])
    um.report(runs, out / "report.html")
    seconds = json.loads(times.read_text())
    print(table(runs, seconds).markdown())
    print(
        f"\nMDL took {seconds['MDL'] / 60:.1f} min, the teachers {sum(seconds[name] for name in SEEN) / 60:.1f},",
        end=" ",
    )
    print(f"and everything {sum(seconds.values()) / 60:.0f}.")


if __name__ == "__main__":
    main()
