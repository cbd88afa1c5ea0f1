"""The one way to save, load and pickle a method and its fit. storage/formats.py describes the files."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from pydantic import Field, PlainSerializer, model_validator
from torch import Tensor, nn

from url_models.classifier.fit.estimate import AccuracyEstimate
from url_models.classifier.fit.examples import Examples
from url_models.classifier.fit.familiarity import Familiarity
from url_models.classifier.fit.fitted import Fitted
from url_models.classifier.fit.names import ClassNames
from url_models.classifier.fit.previews import SIDE, Previews
from url_models.errors import UserError, printable
from url_models.methods.base import Method
from url_models.methods.external import External
from url_models.methods.fitting import fit_scorer
from url_models.methods.parsing import MethodLike, as_method
from url_models.methods.refitted import Refitted
from url_models.methods.registry import METHODS, is_built_in
from url_models.methods.scorers import StoredScorer
from url_models.methods.task import Task
from url_models.storage.formats import ClassifierFile, FitFile, PreviewsFile, Record, StoredMethod
from url_models.storage.reader import PathLike, user_path
from url_models.storage.writer import claim, file_kind, is_stream, write_tensors_together

PICKLE = Path("The pickle")  # in messages, where a file's path would be
SomeFile = TypeVar("SomeFile", bound=FitFile)


class _StoredFit(Record):
    """A file's `fitted`. Give a new field a default, which older files then get."""

    scorer: StoredScorer
    classes: list[Any]
    estimate: tuple[float, float, float, int] | None = None
    familiarity: Familiarity | None = None
    support: Annotated[Task, PlainSerializer(lambda task: task._asdict())] | None = None
    keys: Tensor | None = None  # this and the next are as in `Examples`
    sketches: Tensor | None = None
    names: ClassNames | None = None
    overruled: dict[int, list[Any]] = Field(default={})
    recall: list[float | None] = Field(default=[])  # the estimate's, for each class

    @model_validator(mode="after")
    def _require_one_length(self) -> Self:
        if self.support:
            crops = [] if self.support.crops is None else [self.support.crops]
            parts = [self.support.features, self.support.labels, self.keys, self.sketches, *crops]
            if len({-1 if part is None else len(part) for part in parts}) > 1:
                raise ValueError("the parts of its support set differ in length")
        return self


def _content(kind: type[FitFile], entries: dict[str, Any], method: Method, fitted: Fitted | None) -> dict[str, Any]:
    stored = StoredMethod(
        name=method.name, options=method.options, teachers=method.teachers, own=not is_built_in(method)
    )
    content = kind.header() | entries | {"method": dict(stored), "fitted": {}}
    if fitted:
        fields = vars(fitted) | {"classes": fitted.classes.tolist()}
        if fitted.estimate:
            fields |= {"estimate": tuple(fitted.estimate), "recall": list(fitted.estimate.recall.values())}
        if (examples := fitted.examples) is not None:
            support = examples.task(fitted.declared or ())[1]
            fields |= {
                "support": support,
                "keys": examples.keys,
                "sketches": examples.sketches,
                "overruled": dict(examples.overruled),
            }
        content["fitted"] = _StoredFit.model_validate(fields).model_dump()
    return content


# Saving.


def claimed(path: PathLike, kind: type[FitFile], inputs: Iterable[PathLike]) -> Path:
    return claim(path, kind.KIND, inputs)


def save(path: PathLike, kind: type[FitFile], entries: dict[str, Any], fitted: Fitted, inputs: list[str]) -> None:
    """Write the file, with these `entries` of its own kind, and beside it any previews."""
    _require_storable(fitted)
    files = {(path := claimed(path, kind, inputs)): _content(kind, entries, fitted.method, fitted)}
    if is_stream(path):
        write_tensors_together(files)
        return
    private, examples = _private_path(path), with_previews(fitted, path).examples  # a pickle has lost its own
    if examples and any(examples.previews.names):
        content = PreviewsFile.header() | {"keys": examples.keys, "previews": dict(examples.previews)}
        files[claim(private, PreviewsFile.KIND, inputs)] = content
    write_tensors_together(files)
    if private not in files and file_kind(private) == PreviewsFile.KIND:  # it holds only examples that are gone
        private.unlink()


class Version(NamedTuple):
    path: str
    stamp: tuple[int, int]  # every save changes it


def version_of(path: PathLike) -> Version | None:
    real = os.path.realpath(user_path(path))
    return Version(real, ((found := os.stat(real)).st_ino, found.st_mtime_ns)) if os.path.isfile(real) else None


def is_update(path: PathLike, origin: Version | None) -> bool:
    """Say whether this is the file that a fit came from. If it has been saved again since, refuse to lose that work."""
    if origin is None or (now := version_of(path)) is None or now.path != origin.path:
        return False
    if now != origin:
        raise UserError(
            f"{path} has changed since it was loaded. Load it and make your change again, or save elsewhere."
        )
    return True


def pickled(kind: type[FitFile], entries: dict[str, Any], method: Method, fitted: Fitted | None) -> dict[str, Any]:
    """Return a file's content, with what only a pickle can hold: the caller's own method, and what that fitted."""
    content = _content(kind, entries, method, fitted)
    if fitted and isinstance(fitted.scorer, Refitted):
        content["fitted"]["scorer"]["model"] = fitted.scorer.model
    source, options = (method._source, method._given()) if isinstance(method, External) else (method, {})
    return {"file": content, "method": None if is_built_in(method) else source, "options": options}


def _private_path(classifier: Path) -> Path:
    """It lies beside the file itself, and not beside a link to it."""
    return _beside(Path(os.path.realpath(classifier)) if classifier.is_symlink() else classifier)


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name[:200]}.private")


def _require_storable(fitted: Fitted) -> None:
    """Refuse a fit that would not load again without pickled code."""
    if not all(type(label) in (str, int, float, bool) for label in fitted.classes.tolist()):
        raise UserError("Only labels that are strings or numbers can be saved.")
    if odd := [name for name, value in fitted.scorer.state().items() if not _is_plain(value)]:
        raise UserError(
            f"Can't save the field {odd[0]} of {fitted.method.name}'s scorer. Make it a tensor or a plain value."
        )


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) or type(value) in (type(None), bool, int, float, str)


# Loading.


def unpickled(kind: type[SomeFile], state: dict[str, Any]) -> tuple[SomeFile, Method]:
    file, own = kind.parse(state["file"], PICKLE), state["method"]
    return file, restored_method(file, None if own is None else as_method(own, **state["options"]), PICKLE)


def restored_fit(
    file: FitFile,
    method: Method,
    device: torch.device,
    some_row: Callable[[Fitted], Tensor] | None,
    tuned: nn.Module | None = None,
) -> Fitted | None:
    """Rebuild a file's fit, and try it on `some_row`. Call it within `rebuilding`."""
    if not file.fitted:
        return None
    stored = _StoredFit.model_validate(
        {name: _moved(file.fitted[name], device) for name in _StoredFit.model_fields if name in file.fitted}
    )
    scorer, classes = stored.scorer, np.array(stored.classes)
    if isinstance(scorer, Refitted) and scorer.model is None:  # what a caller's own method fitted is never stored
        scorer = fit_scorer(method, scorer.task())
    estimate = stored.estimate and AccuracyEstimate(
        *stored.estimate, dict(zip(stored.classes, stored.recall, strict=False))
    )
    fitted = Fitted(method, scorer, classes, estimate, stored.familiarity, stored.names, None, tuned)
    if (task := stored.support) and stored.keys is not None and stored.sketches is not None:
        targets, count = fitted.targets, len(stored.keys)
        labels = targets.from_numbers(task.labels, classes)
        previews = _checked_previews(file.previews, count) or Previews.lost(
            count, SIDE * isinstance(file, ClassifierFile)
        )
        own = task.features, stored.keys.cpu(), stored.sketches.cpu(), previews
        fitted = replace(
            fitted,
            examples=Examples(
                targets, labels, *own, task.widths, task.views, task.unlabelled, task.crops, stored.overruled
            ),
        )
    if some_row and scorer(some_row(fitted)).shape != (1, len(classes)):
        raise ValueError("its head does not match its classes")
    return fitted


def with_previews(fitted: Fitted, path: Path) -> Fitted:
    """Take any previews that the fit lacks from beside a classifier's file.

    They are matched by key, since a save that was killed may have left the private file of another version.
    """
    if (examples := fitted.examples) is None or all(examples.previews.names):
        return fitted
    for private in dict.fromkeys([_private_path(path), _beside(path)]):  # up to format 6, it lay beside a link
        with suppress(OSError, ValueError, RuntimeError):
            file, places = PreviewsFile.read(private), defaultdict(list)
            if theirs := _checked_previews(file.previews, len(file.keys)):
                for place, key in enumerate(file.keys.tolist(), len(examples)):
                    places[key].append(place)
                pairs = enumerate(zip(examples.keys.tolist(), examples.previews.names, strict=True))
                chosen = [places[key].pop(0) if places[key] and not name else row for row, (key, name) in pairs]
                previews = examples.previews.followed_by(theirs).chosen(chosen)
                return replace(fitted, examples=replace(examples, previews=previews))
    return fitted


def _checked_previews(content: dict[str, Any], count: int) -> Previews | None:
    if not content:
        return None
    previews = Previews.model_validate(content)
    if {len(part) for _, part in previews} != {count}:
        raise ValueError("the parts of its support set differ in length")
    return previews


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _moved(inner, device) for name, inner in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value


def restored_method(file: FitFile, own: MethodLike | None, path: PathLike) -> Method:
    """Rebuild a file's method. Its name is never imported, so loading runs no code that the caller has not named."""
    name = file.method.name
    if own is None and file.method.own:
        raise UserError(
            f"{path} was fitted with your own method, {name}. Give it again, as --method module:name or "
            "load(path, method=...)."
        )
    if own is None and name not in METHODS:
        raise file.damaged(path, f"its method, {name}, is not known to this release")
    method = as_method(name if own is None else own)
    if method.name != name:
        raise UserError(f"{path} was fitted with {name}, but got {method.name}. Give the same method.")
    with file.as_damage(path):
        return method.with_options(**file.method.options, teachers=file.method.teachers)


def rebuilding(file: FitFile, method: Method, path: PathLike) -> AbstractContextManager[None]:
    """An error in rebuilding one of our heads is the file's fault. One in the caller's own method is passed on."""
    return file.as_damage(path) if is_built_in(method) else _noting(path)


@contextmanager
def _noting(path: PathLike) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(printable(f"This was in loading {path}, which may come from another version of the method."))
        raise
