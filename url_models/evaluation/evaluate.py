"""Few-shot accuracy of several methods on the same episodes: plan, embed, score, summarise."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import require_finite
from url_models.backbones.loading import BackboneLike, Transform, as_backbones, listed, name_of
from url_models.data.images import ImageReader
from url_models.data.loading import DomainLike, files_of, load_domains
from url_models.devices import DeviceLike, process_group, rank
from url_models.evaluation.classes import declared_seen
from url_models.evaluation.diagnostics import Diagnostics
from url_models.evaluation.earlier import write_results
from url_models.evaluation.planning import MethodsLike, Plan, Request, describe, named_methods, plan_for
from url_models.evaluation.results import score_entry
from url_models.evaluation.scoring import EvaluationSet, Scores, score
from url_models.evaluation.sizes import require_detail, size_entries
from url_models.evaluation.summary import summarise
from url_models.evaluation.unfinished import Unfinished, describe_backbone, reuse_key
from url_models.limits import require_at_least
from url_models.methods.base import Method
from url_models.methods.fitting import diverged, is_transductive
from url_models.methods.heads.mokd import Mokd
from url_models.methods.learned_state import ready_for
from url_models.options import ConfigLike, config_files, read_config
from url_models.progress import note
from url_models.storage.formats import ResultsFile
from url_models.storage.reader import PathLike, with_checksum
from url_models.storage.writer import claim

_DIAGNOSTIC_ROWS, _DIAGNOSTIC_SHOTS = 48, 5


def evaluate(
    backbone: BackboneLike | Sequence[BackboneLike],
    data: DomainLike | Iterable[DomainLike],
    methods: MethodsLike = "ncc,pa,mokd",
    *,
    episodes: int = 600,
    protocol: str = "standard",
    split: str | None = None,
    seed: int | Sequence[int] = 0,
    ways: int | None = None,
    shots: int | None = None,
    queries: int | None = None,
    preset: str | None = None,
    config: ConfigLike = None,
    curves: bool = False,
    transform: Transform | None = None,
    image_size: int | None = None,
    enlarge: bool = False,
    seen: str | Iterable[str] = (),
    batch_size: int = 64,
    amp: bool = False,
    device: DeviceLike = None,
    skip_unreadable: bool = False,
    bit_depth: int | None = None,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """Measure few-shot accuracy, with every method on the same episodes.

    Args:
        backbone: Anything that `load_backbone` takes, your own module, or a list of several teachers. A method with
            learned state finds it here.
        data: Image folders, stores or `Domain`s.
        methods: Names with any options, as in `"ncc,mokd:gamma=1"`, `Method`s, scikit-learn estimators, or functions
            of (features, labels) that return anything with a `predict`. A dict gives them names of your choice.
        episodes: For each domain and seed.
        protocol: `"standard"` is Meta-Dataset's, with varying ways and shots. The others are `"5shot"` and `"1shot"`.
        split: `"train"`, `"val"`, `"test"` or `"all"`. By default the test classes, or all of a small domain's,
            without any that the backbone was trained or validated on.
        seed: Decides the episodes. Several seeds' episodes are pooled.
        ways: Fixes the classes in an episode.
        shots: Fixes the support images of each class.
        queries: Fixes the query images of each class.
        preset: `"paper"` gives the papers' options, by Meta-Dataset's domain names.
        config: A TOML file or a dict with a table of options for each method, for all domains or for each.
        curves: Also record the accuracy after each step.
        transform: Makes your own module's input from a Pillow image.
        image_size: Run the backbone on each whole image, squashed into a square of this side.
        enlarge: Allow a store that shrank its images below the backbone's size.
        seen: Domains whose training classes the backbone has seen, if it keeps no record of that.
        batch_size: Images embedded at once.
        amp: Embed in bfloat16. It does not affect the heads, or methods that tune the backbone.
        device: By default the best one present.
        skip_unreadable: Count and leave out the images that don't decode.
        bit_depth: How many bits of 16-bit files are in use.
        out: A JSON file for the results. The same call after an interruption then keeps the finished domains.
            Another run's results there are first copied to `NAME.1.json`.

    Returns:
        The content of results.json. `["domains"][domain][method]` has `mean`, `ci95` and `episodes`, in percent.

    Examples:
        >>> import url_models as um
        >>> results = um.evaluate("runs/alpha", "data/beta", "ncc,auto", episodes=3)
        >>> len(results["domains"]["beta"]["auto"]["episodes"])
        3
    """
    # Plan.
    chosen, sources = named_methods(methods), listed(backbone)
    request = Request(
        episodes=int(episodes),
        seeds=[int(number) for number in np.atleast_1d(seed)],
        split=split,
        preset=preset,
        protocol=protocol,
        ways=ways and int(ways),
        shots=shots and int(shots),
        queries=queries and int(queries),
    )
    require_at_least(1, batch_size=batch_size)
    domains = load_domains(data, ImageReader(bit_depth, skip_unreadable))
    general, by_domain = read_config(config, [domain.name for domain in domains])
    backbones = as_backbones(sources, transform, device, image_size)
    seen = declared_seen(seen, domains)
    if not enlarge:
        require_detail(domains, backbones)
    inputs = [*files_of(domains), *config_files(config), *(file for backbone in backbones for file in backbone.files)]
    out = None if out is None else claim(out, "results", inputs)
    unfinished = Unfinished(out, inputs)
    plans = [
        plan_for(domain, backbones, seen, chosen, request, [general, by_domain[domain.name]], curves)
        for domain in domains
    ]

    extras = {name: value for name, value in {"amp": amp, "image_size": image_size, "seen": seen}.items() if value}
    settings = {"backbone": list(map(name_of, sources)), **asdict(request), **extras}
    results: dict[str, Any] = {"format": ResultsFile.NEWEST, "settings": settings, "domains": {}, "tasks": {}}
    described = [None if transform else describe_backbone(backbone) for backbone in backbones if unfinished.path]
    with process_group(backbones[0].device):
        # Embed and score, a domain at a time.
        for plan in plans:
            name, task, key = plan.domain.name, describe(plan), ""
            if unfinished.path:
                key = reuse_key(described, plan, task, request.seeds, bit_depth, *["amp"] * amp)
            if found := unfinished.finished(name, key):
                note(f"{name}: finished already, in {unfinished.path}")
            else:
                found = _embed_and_score(plan, task, backbones, batch_size, amp, len(request.seeds))
            results["domains"][name], results["tasks"][name] = found
            unfinished.add(results, name, key)

        # Summarise.
        results = with_checksum(results | {"summary": summarise(results)})
        if out is not None and rank() == 0:
            write_results(out, results)
        unfinished.remove()
    return results


def _embed_and_score(
    plan: Plan, task: dict[str, Any], backbones: list[Backbone], batch_size: int, amp: bool, seeds: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The domain's entry for each method, and its `task` with their times and any diagnostics."""
    domain, test_set = plan.domain, EvaluationSet.of(plan.domain, plan.episodes)
    capped = f", capped at {domain.max_per_class} per class" if domain.max_per_class else ""
    sizes = f"{task['classes']} classes, {len(test_set.numbers)} images{capped}"
    note(f"{domain.name}: {len(test_set.episodes)} episodes on {plan.tested.in_words()} ({sizes})")
    task |= size_entries(domain, test_set.numbers, backbones)

    tallies = {name: _Tally(ready_for(method, backbones)) for name, method in plan.methods.items()}
    methods = [tally.method for tally in tallies.values()]
    for part in test_set.embedded_parts(backbones, methods, batch_size, amp):
        for embedded in part.embeddings:
            require_finite(embedded.final, f"The features of {domain.name}")
        for name, tally in tallies.items():
            tally.add(part, backbones, f"{domain.name} {name}")
        if part.first == 0:
            task |= _diagnostics(part, methods)
    task["seconds_per_episode"] = {name: tally.seconds / len(test_set.episodes) for name, tally in tallies.items()}
    return {name: tally.entry(seeds) for name, tally in tallies.items()}, task


@dataclass
class _Tally:
    """One method's scores on a domain so far: for each part, one for each candidate backbone."""

    method: Method
    parts: list[list[Scores]] = field(default_factory=list)
    seconds: float = 0.0

    def add(self, test_set: EvaluationSet, backbones: list[Backbone], title: str) -> None:
        started, candidates = time.perf_counter(), [(backbones, test_set)]
        if self.method.teachers == "best" and test_set.embeddings:
            pairs = zip(backbones, test_set.embeddings, strict=True)
            candidates = [([backbone], replace(test_set, embeddings=[embedded])) for backbone, embedded in pairs]
        self.parts.append([score(self.method, *candidate, title) for candidate in candidates])
        for scores in self.parts[-1]:
            if (spoiled := np.isnan(scores.accuracies).any(1)).any():
                raise diverged(
                    self.method, f" on episode {test_set.first + spoiled.argmax()} of {test_set.domain.name}"
                )
        self.seconds += time.perf_counter() - started

    def entry(self, seeds: int) -> dict[str, Any]:
        tables = [np.concatenate([part.accuracies for part in parts]) for parts in zip(*self.parts, strict=True)]
        means = [float(table[:, -1].mean()) for table in tables]
        best = int(np.argmax(means))  # with hindsight on these very episodes, as in URL's tables
        entry = score_entry(tables[best], seeds)
        if self.method.teachers == "best":
            entry |= {"teacher": best, "teacher_means": means}
        if idle := sum(part[best].without_steps for part in self.parts):
            entry["without_steps"] = idle
        if is_transductive(self.method):
            entry["transductive"] = True
        return entry | {"options": self.method.options}


def _diagnostics(test_set: EvaluationSet, methods: list[Method]) -> dict[str, Any]:
    """Return MOKD's diagnostics, if it is among the methods, on the first episode that has enough examples."""
    mokd = next((method for method in methods if isinstance(method, Mokd)), None)
    if mokd is None:
        return {}
    shots = [min(len(episode.support) / len(episode.classes), _DIAGNOSTIC_SHOTS) for episode in test_set.episodes]
    episode = test_set.episodes[number := int(np.argmax(shots))]
    if not mokd.can_learn(task := test_set.task(episode, mokd)):
        return {}
    return {"diagnostics": Diagnostics(**mokd.diagnostics(task, _DIAGNOSTIC_ROWS)).as_json() | {"episode": number}}
