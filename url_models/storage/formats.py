"""What each kind of stored file holds. docs/formats.md describes them for users.

A file is upgraded once, as it is read, so these models describe only the newest format. A field with a default may be
absent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, StrictInt, ValidationError
from torch import Tensor

from url_models.errors import UserError, first_line
from url_models.limits import MOST
from url_models.storage.migrations import upgraded
from url_models.storage.reader import PathLike, read_json, read_tensors, with_checksum

Count = Annotated[StrictInt, Field(ge=0)]
Size = Annotated[StrictInt, Field(ge=1)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Percent = Annotated[Number, Field(ge=0, le=100)]
Table = InstanceOf[dict[str, Any]]  # kept as it is, so a state dict keeps its modules' versions


class Record(BaseModel):
    """A part of a file."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)


class File(Record):
    """A whole file. `REMEDY` says how to get a sound one again."""

    KIND: ClassVar[str]
    NEWEST: ClassVar[int]
    REMEDY: ClassVar[str]
    format: Size  # as it was written

    @classmethod
    def header(cls) -> dict[str, Any]:
        return {"format": cls.NEWEST, "kind": cls.KIND}

    @classmethod
    def parse(cls, content: Any, path: PathLike) -> Self:
        """Upgrade and check a file's content. Refuse another kind of file, a later release's, and a damaged one."""
        if not isinstance(content, dict) or "format" not in content or content.get("kind", cls.KIND) != cls.KIND:
            kind = content.get("kind") if isinstance(content, dict) else None
            remedy = f"It holds a {kind}." if isinstance(kind, str) and kind != cls.KIND else cls.REMEDY
            raise UserError(f"{path} is not a url-models {cls.KIND} file, or is damaged. {remedy}")
        if isinstance(content["format"], int) and content["format"] > cls.NEWEST:
            raise UserError(
                f"{path} has {cls.KIND} format {content['format']}, and this release reads up to {cls.NEWEST}. "
                "Upgrade fastkernels."
            )
        with cls.as_damage(path):
            return cls.model_validate(upgraded(cls.KIND, content))

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a file of tensors."""
        return cls.parse(read_tensors(path, cls.REMEDY), path)

    @classmethod
    def checked_json(cls, path: PathLike) -> dict[str, Any]:
        """Read a JSON file, and return its content once that fits the model and its checksum."""
        content: dict[str, Any] = read_json(path, cls.REMEDY)
        cls.parse(content, path)
        if "checksum" in content and content != with_checksum(content):
            raise UserError(
                f"{path} is damaged: its checksum is wrong. {cls.REMEDY} If you edited it, delete its checksum entry."
            )
        return content

    @classmethod
    def damaged(cls, path: PathLike, fault: str) -> UserError:
        return UserError(f"{path} is damaged: {fault}. {cls.REMEDY}")

    @classmethod
    @contextmanager
    def as_damage(cls, path: PathLike) -> Iterator[None]:
        """Blame the file for any error in rebuilding something from it."""
        try:
            yield
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "its content"
            raise cls.damaged(path, f"{place} is {'missing' if 'missing' in fault['type'] else 'not valid'}") from error
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise cls.damaged(path, first_line(error)) from error


# Checkpoints.


class Origin(Record, extra="allow"):
    """How to build a network again, and what input it takes."""

    image_size: Size | None = None
    resize: Literal["paper", "antialias"] | None = None
    architecture: str = ""  # which a caller's own network lacks. With `hub`, it names a Hugging Face model
    pretrained: str = ""  # a frozen teacher may have only this name
    colours: tuple[tuple[Number, ...], ...] | None = None  # map [−1, 1] to a pretrained network's input


class LearnedState(Record):
    options: Table
    domains: dict[str, Count]  # those that it was trained on, with their numbers of classes
    weights: Table


class Checkpoint(File):
    KIND, NEWEST, REMEDY = "checkpoint", 2, "Copy or download it again."
    origin: Origin
    network: Table
    trained_on: dict[str, list[str]]  # each domain's training classes, in the order of its labels
    classifiers: dict[str, dict[str, Tensor]]  # each domain's last layer
    states: dict[str, LearnedState] = {}  # by the method's name
    companions: list[Any] = []  # the other teachers of a run on several, each a checkpoint


class BestCheckpoint(Checkpoint):
    """It also has each domain's accuracy, as `validation`."""

    REMEDY = "Copy it again, or copy last.pt in its place."


class OptimiserState(Record):
    state: InstanceOf[dict[int, Any]]
    param_groups: list[Table]


class TrainingState(Record):
    optimisers: list[OptimiserState]
    adaptors: Table
    best: float
    kept: dict[str, float] = {}
    checksums: dict[str, Tensor] = {}  # of each domain's images


class LastCheckpoint(Checkpoint):
    REMEDY = "Copy it again, or remove it to train from the start."
    step: Count
    settings: Table = {}  # as settings.json: every resolved one, and fingerprints of the teachers and the classes
    training: TrainingState | None = None


# Classifiers. Their `fitted` is checked by classifier/outputs/saving.py, once its method and device are known.


class StoredMethod(Record):
    name: str
    options: Table
    teachers: str
    own: bool = False  # the caller's, who must give it again


class StoredBackbone(Record):
    """Ours is stored whole, a hub's by name or packed, and the caller's own by its fingerprint alone."""

    checkpoint: Table | None
    pretrained: str | None
    packed: dict[str, Tensor] | None = None  # a timm model's weights, or the bytes of a Hugging Face model's files
    plain_pooling: bool = False  # with no pooled output, take the first token or the mean map
    image_size: Annotated[int, Field(ge=1, le=MOST["image_size"])] | None = None  # if not the published one
    fingerprint: str  # a hash of its weights
    probe: tuple[list[int], Tensor]  # the shape and a thumbnail of what its preprocessing makes of a fixed image


class ImageOptions(Record):
    """How a classifier reads and frames its images."""

    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    resize: Literal["squash", "pad", "crop", "backbone"] | None = None
    image_size: Annotated[int, Field(ge=1, le=MOST["image_size"])] | None = None


class FitFile(File):
    """What every kind of classifier's file holds."""

    REMEDY = "Copy it again, or fit it again."
    method: StoredMethod
    fitted: Table
    adapters: dict[str, Tensor] = {}  # of `lora`, by a hash of each layer's weight
    previews: Table = {}  # as in `PreviewsFile`, if they came within the file


class ClassifierFile(FitFile):
    KIND, NEWEST = "classifier", 7
    backbones: list[StoredBackbone] = Field(min_length=1)
    images: ImageOptions
    states: dict[str, LearnedState] = {}
    tuned: Table | list[Any] | None  # the weights, if the method changed them. Up to format 4, with no names


class PreviewsFile(File):
    """Lies beside a classifier's file, with what only `review` needs."""

    KIND, NEWEST, REMEDY = "private", 1, "Fit the classifier again."
    keys: Tensor
    previews: Table


class TextClassifierFile(FitFile):
    KIND, NEWEST = "text classifier", 2
    backbone: str  # a sentence-transformers model's name or folder
    fingerprint: str
    probe: Tensor | None = None  # its features of fixed texts


class FeatureClassifierFile(FitFile):
    KIND, NEWEST = "feature classifier", 3
    width: Size
    double: bool
    columns: list[Any] | None


# Stores.


class StoredClass(Record):
    name: str
    split: Literal["train", "val", "test"]
    size: Count
    group: str | None = None


class StorePlan(File):
    """The manifest of a store that may be unfinished. Until it is whole, unfinished.json and .log stand in for it."""

    KIND, NEWEST, REMEDY = "store", 2, "Copy the store again, or remove its folder and prepare it again."


class Manifest(StorePlan):
    name: str
    classes: list[StoredClass]
    hierarchy: list[list[str]]
    declared_splits: bool
    max_per_class: Size | None = None
    bytes: Count
    preprocessing: Table = {}
    shrunk_to: Size | None = None  # absent where that is not known


# Results.


class Accuracies(Record):
    mean: Percent
    ci95: Annotated[Number, Field(ge=0)]
    episodes: list[Percent]
    curve: list[Percent] = []
    without_steps: Count = 0  # episodes in which the method took no step
    transductive: bool = False
    options: Table = {}


class StoredDiagnostics(Record):
    before: list[list[Number]]
    after: list[list[Number]]
    scales: list[Annotated[Number, Field(ge=0)]]
    power: list[Number]
    episode: Count | None = None  # its place in the lists of episodes


class TestedImages(Record):
    split: str = "test"
    seen: bool = False
    training_classes: Count = 0  # of the backbone, among those tested
    max_per_class: Size | None = None
    shrunk_to: Size | None = None
    input_sizes: list[Size] = []


class EpisodeSummary(TestedImages):
    fingerprint: str = ""
    ways: list[Size] = []
    support: list[Size] = []
    diagnostics: StoredDiagnostics | None = None


class ResultsFile(File):
    KIND, NEWEST, REMEDY = "results", 1, "Copy it again, or run evaluate again."
    settings: Table = {}
    domains: dict[str, dict[str, Accuracies]]
    tasks: dict[str, EpisodeSummary] = {}


class Recalls(TestedImages):
    images: Size
    recall: dict[Annotated[str, Field(pattern=r"^[1-9][0-9]{0,9}$")], Percent]  # by k


class RetrievalFile(File):
    KIND, NEWEST, REMEDY = "retrieval", 1, "Copy it again, or run retrieve again."
    settings: Table = {}
    domains: dict[str, Recalls]
