"""What a table's reader must be told of how its figures came about."""

from collections.abc import Callable, Iterator, Mapping

from url_models.errors import some_of
from url_models.evaluation.results import Results
from url_models.evaluation.summary import STANDARD, Entry, are_alike, is_enlarged, protocol_of

Tasks = dict[str, dict[str, Entry]]  # by domain, and then by column
_SPLITS = {"all": "all classes", "held-out": "held-out classes", "train": "train split", "val": "validation split"}


def label(domain: str, tasks: Mapping[str, Entry]) -> str:
    """Return a row's name, with what sets it apart from the test classes of an unseen domain."""
    marks = ["seen"] * all(task.get("seen") for task in tasks.values())
    marks += [mark for task in tasks.values() for mark in _marks(task)]
    return f"{domain} ({', '.join(dict.fromkeys(marks))})" if marks else domain


def of_one(task: Entry) -> str:
    """Return all that sets one figure apart from standard episodes of the test classes."""
    protocol = [] if protocol_of(task) in ("", STANDARD) else [protocol_of(task)]
    return "; ".join([*protocol, *_marks(task), *["tested on training classes"] * _has_training_classes(task)])


def _marks(task: Entry) -> Iterator[str]:
    if task.get("split") in _SPLITS:
        yield _SPLITS[task["split"]]
    if task.get("max_per_class"):
        yield f"at most {task['max_per_class']} per class"
    if is_enlarged(task):
        yield f"enlarged from {task['shrunk_to']} px"


def of_protocols(tasks: Tasks) -> Iterator[str]:
    by_column = {name: protocol_of(task) for own in tasks.values() for name, task in own.items()}
    for protocol in dict.fromkeys(filter(None, by_column.values())):
        names = [name for name, own in by_column.items() if own == protocol]
        kind = "follow Meta-Dataset's standard protocol" if protocol == STANDARD else f"are {protocol}"
        yield f"Episodes {kind}{'' if len(names) == len(by_column) else f' for {some_of(names, 20)}'}."


def of_images(tasks: Tasks) -> Iterator[str]:
    for domain, own in tasks.items():
        if who := _columns_where(own, _has_training_classes):
            yield f"On {domain}, {who} tested on training classes, which inflates the figures."
        if not are_alike(list(own.values())):
            yield f"On {domain}, the columns differ in their classes or protocol, so they are not ranked or compared."


def _columns_where(tasks: Mapping[str, Entry], holds: Callable[[Entry], bool]) -> str:
    names = [name for name, task in tasks.items() if holds(task)]
    if len(names) == len(tasks):
        return "every column was"
    return f"{some_of(names, 20)} {'was' if len(names) == 1 else 'were'}" if names else ""


def _has_training_classes(task: Entry) -> bool:
    """Older results have no count of them."""
    return bool(task.get("training_classes", task.get("seen") and task.get("split") in ("all", "train")))


def of_methods(results: Results) -> Iterator[str]:
    entries = [(domain, *pair) for domain, methods in results["domains"].items() for pair in methods.items()]
    for domain, name, entry in entries:
        if idle := entry.get("without_steps"):
            yield f"On {domain}, {name} took no step, and so is ncc, in {idle} of {len(entry['episodes'])} episodes."
    for name in dict.fromkeys(name for _, name, entry in entries if entry.get("transductive")):
        yield f"{name} is transductive: it learned from each episode's queries, without their labels."
    if counts := sorted({len(entry["training_means"]) for *_, entry in entries if "training_means" in entry}):
        yield f"sd is the standard deviation over {' or '.join(map(str, counts))} training seeds."
