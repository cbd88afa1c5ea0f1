"""Images: where they come from, how they are embedded, and `FewShotClassifier`."""

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import probe_image
from url_models.backbones.embedder import Embedder, Embedding
from url_models.backbones.huggingface import with_todays_names
from url_models.backbones.loading import BackboneLike, Transform, as_backbones
from url_models.backbones.loading import listed as listed_backbones
from url_models.backbones.sizes import framed
from url_models.backbones.stored import described_backbone, restored_backbone
from url_models.backbones.text_side import NameFeatures, read_names, require_text_side
from url_models.classifier import DEFAULT_BACKBONE, DEFAULT_NAMES_BACKBONE, RESIZES
from url_models.classifier.classifier import Classifier
from url_models.classifier.encoder import Embed, Encoder
from url_models.classifier.fit.examples import Examples
from url_models.classifier.fit.fitted import Fitted, Tuned
from url_models.classifier.fit.names import NamesLike
from url_models.classifier.fit.previews import SIDE, Preview, Previews
from url_models.classifier.labels.corrections import Entry
from url_models.classifier.labels.csv import LABEL_HEADINGS, Table, read_table
from url_models.classifier.labels.spelling import clean, label_of_folder
from url_models.classifier.outputs import export, saving
from url_models.classifier.source import Item, Source
from url_models.data.domain import Pixels
from url_models.data.folders import class_folders, scan
from url_models.data.framing import Framing
from url_models.data.images import IMAGE_SUFFIXES, ImageLike, ImageReader, is_encoded
from url_models.devices import DeviceLike
from url_models.errors import UserError, require_choice
from url_models.limits import require_at_least
from url_models.methods.auto import Auto
from url_models.methods.base import Method
from url_models.methods.fitting import tune_copy
from url_models.methods.learned_state import needs_state, ready_for, stored_state
from url_models.methods.parsing import MethodLike
from url_models.methods.tuned.low_rank import merge_stored, stored_adapters
from url_models.storage.formats import ClassifierFile, ImageOptions
from url_models.storage.keys import image_keys, sketches_of
from url_models.storage.reader import PathLike, user_path
from url_models.storage.writer import claim

ImagesLike = ImageLike | Iterable[ImageLike]
_PATH_HEADINGS = ("path", "file", "filename", "image")
_KEPT_BY_A_CROP = 0.75  # of each side


class ImageSource(Source[Pixels]):
    noun, column = "image", "path"

    def __init__(self, bit_depth: int | None = None, skip_unreadable: bool = False) -> None:
        self.reader = ImageReader(bit_depth, skip_unreadable)

    def each(self, inputs: ImagesLike) -> Iterator[Item]:
        """Yield one image, or those in a folder or a collection.

        An array of three dimensions is one image if it has channels.
        """
        if isinstance(inputs, str | os.PathLike):
            yield from scan(Path(inputs)).all_images() if Path(inputs).is_dir() else [inputs]
        elif isinstance(inputs, np.ndarray | Tensor) and inputs.ndim in (2, 3):
            single = inputs.ndim == 2 or inputs.shape[0 if isinstance(inputs, Tensor) else 2] in (1, 3, 4)
            yield from [inputs] if single else inputs
        elif isinstance(inputs, Image.Image) or is_encoded(inputs) or not isinstance(inputs, Iterable):
            yield inputs
        else:
            for image in inputs:
                yield from self.each(image) if isinstance(image, str | os.PathLike) else [image]

    def path_of(self, item: Item) -> str:
        return os.fspath(item) if isinstance(item, str | os.PathLike) else ""

    def read(self, item: Item) -> Pixels:
        return self.reader(item)

    def sample(self) -> Pixels:
        return probe_image()

    def preview(self, item: Item, content: Pixels, number: int) -> Preview:
        """An image that has no path is named by its number."""
        name, aspect = self.path_of(item), content.shape[1] / content.shape[0]
        thumbnail = np.array(Image.fromarray(content).resize((SIDE, SIDE), reducing_gap=3))
        keys = image_keys(content, thumbnail)
        return Preview(name or f"image {number}", name and os.path.abspath(name), thumbnail, aspect, keys)

    def sketches(self, previews: Previews) -> Tensor:
        return sketches_of(previews.thumbnails)

    def table(self, path: Path) -> Table:
        def names_image(cell: str) -> bool:
            return Path(cell).suffix.lower() in IMAGE_SUFFIXES or os.path.isfile(path.parent / cell)

        return read_table(path, [_PATH_HEADINGS, LABEL_HEADINGS], names_image)

    def item_of(self, entry: Entry, table: Path) -> Path:
        """Find a named file from the table's folder or else, as `predict` writes names, from the current one."""
        spellings = (entry.name, entry.name.replace("\\", "/"))
        for path in (folder / spelling for folder in (table.parent, Path()) for spelling in spellings):
            if os.path.isfile(path):
                return path
        raise UserError(
            f"Line {entry.line} of {table} names {entry.name!r}, which is not a file. "
            "Paths start at the table's folder."
        )

    def in_folder(self, path: Path) -> list[tuple[Hashable, str]]:
        """Each top-level folder is a class, whatever is nested in it."""
        pairs = [
            (image, label_of_folder(folder.name))
            for folder in class_folders(scan(path))
            for image in folder.all_images()
        ]
        if not all(clean(label) for _, label in pairs):
            raise UserError(f"A class folder in {path} has a blank name. Name it, or move it away.")
        return list(pairs)

    def readable(self, items: list[Item]) -> list[bool]:
        paths = [self.path_of(item) for item in items]
        usable = self.reader.usable([Path(path) for path in paths if path])
        return [not path or Path(path) in usable for path in paths]


class ImageEncoder(Encoder[Pixels]):
    """`given` and `transform` are the backbones and the preprocessing as the caller gave them."""

    def __init__(
        self,
        backbones: list[Backbone],
        method: Method,
        options: ImageOptions,
        given: Sequence[BackboneLike],
        transform: Transform | None,
        states: dict[str, Any] | None = None,
    ) -> None:
        seeing = [framed(backbone, options.resize, options.image_size) for backbone in backbones]
        self.backbones, self.options, self.transform = backbones, options, transform
        self.own_networks = [network for network in given if isinstance(network, nn.Module)]
        self.method = ready_for(method, seeing, states)
        self.embedder = Embedder(seeing, self.method.uses_views)
        self.files = [file for backbone in backbones for file in backbone.files]
        self.device = backbones[0].device

    def source(self, skip_unreadable: bool = False) -> ImageSource:
        return ImageSource(self.options.bit_depth, skip_unreadable)

    def embed(self, contents: Iterable[Pixels], amp: bool = False) -> list[Embedding]:
        return self.embedder.embed(contents, amp)

    def read_names(self, words: list[str]) -> NameFeatures:
        return read_names(self.backbones[0], words)

    def crops_of(self, content: Pixels) -> list[Pixels]:
        """Only `auto` learns from crops, and a preprocessing of the caller's own may take only images of one size."""
        is_framed = all(isinstance(backbone.preprocess, Framing) for backbone in self.embedder.backbones)
        return crops_of(content) if is_framed and isinstance(self.method, Auto) else []

    def tune(self, contents: Iterable[Pixels], examples: Examples) -> Tuned | None:
        if not self.method.needs_images:
            return None
        _, task = examples.task()
        return Tuned(*tune_copy(self.method, self.embedder.backbones[0], contents, task.labels, task.classes))

    def with_tuned(self, tuned: Backbone, with_untuned: bool) -> Embed[Pixels]:
        return Embedder([tuned, *(self.embedder.backbones if with_untuned else [])]).embed

    def stored(self, fitted: Fitted | None, with_backbone: bool) -> dict[str, Any]:
        tuned = fitted.tuned if fitted else None
        adapters = stored_adapters(self.embedder.backbones[0], tuned)
        return {
            "backbones": [described_backbone(backbone, with_backbone) for backbone in self.backbones],
            "images": self.options.model_dump(),
            "states": {self.method.name: stored_state(self.method)} if needs_state(self.method) else {},
            "tuned": tuned.network.state_dict() if isinstance(tuned, Backbone) and not adapters else None,
            "adapters": adapters,
        }

    def pickled(self, fitted: Fitted | None) -> dict[str, Any]:
        """A pickle holds the backbones: within the file if it can, and otherwise as the objects that they are."""
        networks = None
        if self.own_networks or any(backbone.origin.get("hub") for backbone in self.backbones):
            networks = [old.network if old.network in self.own_networks else old for old in self.backbones]
        return {"file": self.stored(fitted, networks is None), "networks": networks, "transform": self.transform}

    def restored_tuned(self, file: ClassifierFile) -> Backbone | None:
        """Return the backbone as the method had tuned it, if it did."""
        if (stored := file.tuned) is None and not file.adapters:
            return None
        tuned = self.method.blank_tuned(self.embedder.backbones[0])
        if stored is None:
            merge_stored(tuned, file.adapters)
            return tuned
        weights = stored if isinstance(stored, dict) else dict(zip(tuned.network.state_dict(), stored, strict=True))
        tuned.network.load_state_dict(with_todays_names(tuned.network, weights))
        return tuned


def crops_of(pixels: Pixels) -> list[Pixels]:
    """Return the top left and the bottom right, which show how a class varies even where it has one image.

    There are no flips: they added little, and would make classes alike that differ only in which way they face.
    """
    height, width = (max(1, round(side * _KEPT_BY_A_CROP)) for side in pixels.shape[:2])
    return [pixels[:height, :width], pixels[-height:, -width:]]


class FewShotClassifier(Classifier[ImagesLike, Pixels]):
    """An image classifier from a few examples of each class, or from their names: a pretrained backbone and a head.

    An image is a path, a Pillow image, an array, a tensor, encoded bytes or an open file. The `inputs` of each verb may
    also be called `images`.

    Args:
        backbone: Anything that `load_backbone` takes, your own module, or a list of several teachers. The default is
            DINOv2-small, or SigLIP with `names`.
        method: As in `fit_head`.
        transform: Makes your own module's input from a Pillow image.
        names: True lets the labels' own words help. A dict gives descriptions of labels, and those labels are classes
            even if they have no example. The backbone must have a text side, as CLIP and SigLIP do.
        device: By default the best one present.
        batch_size: Images embedded at once.
        amp: Embed in bfloat16, which is meant for hardware that has it, and is slower elsewhere.
        bit_depth: How many bits of 16-bit files are in use.
        resize: How an image goes into the backbone's square. `"squash"` and `"pad"` keep all of it, and `"crop"` keeps
            its middle. `"backbone"` is the backbone's own preprocessing, or your `transform`. The default is
            `"squash"`, unless the preprocessing is your own.
        image_size: The square's side. By default, the one that the backbone was trained at.
        **options: The method's own.

    Examples:
        >>> import url_models as um
        >>> model = um.FewShotClassifier().fit("support/")
        >>> model.predict("new/photo.png").shape, model.predict_proba("new/photo.png").sum().round(4).item()
        ((1,), 1.0)
    """

    __module__ = "url_models"  # so that a pickle names no private module
    _SOURCE, _FILE = ImageSource, ClassifierFile
    _encoder: ImageEncoder

    def __init__(
        self,
        backbone: BackboneLike | Sequence[BackboneLike] | None = None,
        method: MethodLike = "auto",
        transform: Transform | None = None,
        *,
        names: NamesLike = False,
        device: DeviceLike = None,
        batch_size: int = 32,
        amp: bool = False,
        bit_depth: int | None = None,
        resize: str | None = None,
        image_size: int | None = None,
        **options: Any,
    ) -> None:
        require_at_least(1, image_size=image_size)
        require_at_least(8, bit_depth=bit_depth)
        if resize is not None:
            require_choice("resize", resize, RESIZES)
        if resize == "backbone" and image_size:
            raise UserError("The backbone's own preprocessing has its own size. Give another resize, or no image_size.")
        chosen = self._configure(method, options, names, batch_size, amp)
        default = DEFAULT_BACKBONE if self._declared is None else DEFAULT_NAMES_BACKBONE
        sources = listed_backbones(default if backbone is None else backbone)
        has_own_preprocessing = transform or any(
            isinstance(source, Backbone) and not source.origin for source in sources
        )
        if has_own_preprocessing and not (resize or image_size):
            resize = "backbone"
        images = ImageOptions.model_validate({"bit_depth": bit_depth, "resize": resize, "image_size": image_size})
        self._encoder = ImageEncoder(as_backbones(sources, transform, device), chosen, images, sources, transform)
        if self._declared is not None:
            require_text_side(self.backbone)
            if len(self.backbones) > 1 and chosen.teachers != "concat":
                raise UserError("Names need the first backbone's own features. Leave out the teachers option.")

    @property
    def backbone(self) -> Backbone:
        """The first of `backbones`."""
        return self.backbones[0]

    @property
    def backbones(self) -> list[Backbone]:
        """The backbone, and any other teachers."""
        return self._encoder.backbones

    @property
    def bit_depth(self) -> int | None:
        return self._encoder.options.bit_depth

    def to_module(self) -> nn.Module:
        """The preprocessing, backbone and head as one module of its own, in eval mode.

        Returns:
            A module from (n, height, width, 3) uint8 RGB pixels, of any height and width, to (n, classes)
            probabilities and (n,) familiarity. It runs on the classifier's device, and answers on that of the pixels.
        """
        return export.Graph(self._encoder.embedder, self._fitted())

    def export(self, path: PathLike) -> Path:
        """Write `to_module` as one graph, with the class names in its metadata, and check it against `predict_proba`.

        Args:
            path: Ends in `.onnx`, which needs the `onnx` extra, or in `.pt2`, for `torch.export.load`.

        Returns:
            The file's path.
        """
        out, exact = claim(path, "export", self.files), object.__new__(type(self))
        vars(exact).update(vars(self), amp=False)  # as the graph is
        export.write(out, self.to_module(), self._fitted(), exact.predict_proba, self.files)
        return out

    @classmethod
    def load(
        cls,
        path: PathLike,
        backbone: BackboneLike | Sequence[BackboneLike] | None = None,
        transform: Transform | None = None,
        *,
        method: MethodLike | None = None,
        device: DeviceLike = None,
        amp: bool = False,
    ) -> Self:
        """Read a classifier that `save` wrote. No code in the file is run.

        Args:
            path: The file.
            backbone: Your own network again, if it was fitted on one. It is checked against a fingerprint.
            transform: Your own transform again, which is checked too.
            method: Your own method again.
            device: By default the best one present.
            amp: Embed in bfloat16.

        Returns:
            The classifier.
        """
        file = ClassifierFile.read(path := user_path(path))
        networks = None if backbone is None else listed_backbones(backbone)
        return cls._loaded(file, path, method, amp, networks=networks, transform=transform, device=device)

    @classmethod
    def _restored(
        cls, file: ClassifierFile, path: Path, method: Method, **given: Any
    ) -> tuple[ImageEncoder, Fitted | None]:
        networks, transform, device = (given.get(name) for name in ("networks", "transform", "device"))
        count = len(file.backbones)
        again: Sequence[Backbone | None] = as_backbones(networks, transform, device) if networks else [None] * count
        if len(again) != count:
            raise UserError(f"{path} was fitted on {count} backbone(s), but got {len(again)}. Give the same ones.")
        pairs = zip(file.backbones, again, strict=True)
        backbones = [restored_backbone(stored, path, network, transform, device) for stored, network in pairs]
        with saving.rebuilding(file, method, path):
            states = {name: dict(state) for name, state in file.states.items()}
            encoder = ImageEncoder(backbones, method, file.images, networks or [], transform, states)
            tuned = encoder.restored_tuned(file)
            takes_any_size = all(backbone.origin for backbone in backbones) and not transform
            some_row = (lambda fitted: fitted.rows(encoder.embed([probe_image()]))) if takes_any_size else None
            fitted = saving.restored_fit(file, encoder.method, encoder.device, some_row, tuned)
        if fitted and not fitted.scorer.is_sound():
            raise UserError(f"{path} holds a fit that diverged. Fit it again, with a lower lr.")
        return encoder, fitted
