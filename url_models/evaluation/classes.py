"""Which of a domain's classes are tested. By default, none that a backbone was trained or validated on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from url_models.backbones.backbone import Backbone
from url_models.data.domain import Domain
from url_models.errors import UserError, require_choice, some_of, warn
from url_models.presets import TEST_DOMAINS

_IN_WORDS = {"all": "all its classes", "held-out": "the classes that training left out"}


class Tested(NamedTuple):
    """The classes in `split` of `domain`, whose splits may have been drawn anew."""

    domain: Domain
    split: str
    called: str  # in results: the split, or "held-out" for what is left of it without the classes that training used
    seen: bool
    training_classes: int

    def in_words(self) -> str:
        return _IN_WORDS.get(self.called, f"the {self.called} split")

    def entries(self) -> dict[str, Any]:
        """Return what results record of them."""
        return {
            "split": self.called,
            "classes": len(self.domain.class_names(self.split)),
            "seen": self.seen,
            "training_classes": self.training_classes,
            "max_per_class": self.domain.max_per_class,
        }


def declared_seen(seen: str | Iterable[str], domains: Sequence[Domain]) -> list[str]:
    """Check the names that the caller gave. One of Meta-Dataset's may be given though it is not evaluated."""
    names = [seen] if isinstance(seen, str) else list(seen)
    for name in names:
        require_choice("seen domain", name, dict.fromkeys([*(domain.name for domain in domains), *TEST_DOMAINS]))
    return names


def tested_classes(
    domain: Domain, split: str | None, backbones: Sequence[Backbone], declared: Sequence[str], least: int
) -> Tested:
    """Choose the classes. A `split` that is given is kept whole. Otherwise at least `least` must be left."""
    histories = [pair for backbone in backbones for pair in backbone.trained_on.items()]
    histories += [(name, []) for name in declared]
    seen, everything = any(name == domain.name for name, _ in histories), set(domain.class_names("all"))
    trained: set[str] = set()
    for name, classes in histories:
        if name == domain.name:
            trained.update(classes or domain.class_names("train"))  # as the authors' checkpoints name no classes
        elif set(classes) <= everything:  # the same domain under another name
            trained.update(classes)
    chosen = split or domain.evaluation_split()
    names = set(domain.class_names(chosen))
    if split is None and names & trained:
        unused = names - trained - set(domain.class_names("val"))  # which chose the run's best step
        return Tested(_with_test_classes(domain, unused, chosen, least), "test", "held-out", seen, 0)
    _warn_of_overlap(domain, chosen, names & trained)
    return Tested(domain, chosen, chosen, seen, len(names & trained))


def _with_test_classes(domain: Domain, names: set[str], split: str, least: int) -> Domain:
    if len(names) < least:
        classes_in_split = f"{len(domain.class_names(split))} {'' if split == 'all' else 'test '}classes"
        fewer_ways = f"--ways {len(names)}, " if len(names) > 1 else ""
        raise UserError(
            f"The backbone was trained or validated on all but {len(names)} of {domain.name}'s {classes_in_split}, and "
            f"{least} are needed. Give {fewer_ways}data with other classes, or --split {split} to test on training "
            "classes, which inflates accuracy."
        )
    classes = [
        replace(own, split="test" if own.name in names and split in (own.split, "all") else "train")
        for own in domain.classes
    ]
    return replace(domain, classes=classes)


def _warn_of_overlap(domain: Domain, split: str, trained: set[str]) -> None:
    """A class in two splits may have been trained on too, by a network that keeps no record."""
    held_out = {own.name for own in domain.classes if own.split != "train" and split in (own.split, "all")}
    if shared := trained | (held_out & set(domain.class_names("train"))):
        message = f"{domain.name}: {len(shared)} evaluated classes are also training classes, which inflates accuracy"
        warn(f"{message}: {some_of(sorted(shared))}.")
