"""An image classifier's parts, and their way to and from the content of a file or a pickle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import probe_image
from url_models.backbones.embedder import Embedder
from url_models.backbones.huggingface import with_todays_names
from url_models.backbones.inputs import framed
from url_models.backbones.loading import Transform
from url_models.classifier.core import Core
from url_models.classifier.fitted import Fitted
from url_models.classifier.saving import described, for_pickle, pickled_method, rebuilding, restored_method
from url_models.classifier.stored_backbone import described_backbone, restored_backbone
from url_models.devices import DeviceLike
from url_models.errors import UserError
from url_models.methods.base import Method
from url_models.methods.learned_state import needs_state, ready_for, stored_state
from url_models.methods.parsing import MethodLike
from url_models.storage.formats import ClassifierFile, ImageOptions

# The attributes that a pickle leaves out: the file's content gives them again, or they are private.
_NOT_PICKLED = {"backbone", "backbones", "method", "_images", "_embedder", "_state", "_own_networks", "_transform"}
_NOT_PICKLED |= {"_changing", "_device", "_input_files", "_model_files"}


class Parts(Core):
    """Backbones, the embedder that frames images for them, a method, and any fit."""

    _own_networks: list[nn.Module]  # those that the caller gave as objects
    _transform: Transform | None

    def _assemble(
        self, backbones: list[Backbone], method: Method, images: ImageOptions, states: dict[str, Any] | None = None
    ) -> None:
        self.backbone, self.backbones, self._images = backbones[0], backbones, images
        seeing = [framed(backbone, images.resize, images.image_size) for backbone in backbones]
        method = ready_for(method, seeing, states)
        files = (file for backbone in backbones for file in backbone.files)
        self._begin(method, Embedder(seeing, method.uses_views), self.backbone.device, files)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the classifier's file, with its backbone. What the caller gave as an object goes as it is."""
        fitted, networks = self._state, None
        if self._own_networks or any(backbone.origin.get("hub") for backbone in self.backbones):
            networks = [old.network if old.network in self._own_networks else old for old in self.backbones]
        content = self._content(fitted, with_backbone=networks is None)
        own = {"networks": networks, "transform": self._transform, "device": self.backbone.device}
        attributes = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        return for_pickle(content, self.method, fitted) | own | {"attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        file = ClassifierFile.parse(state["file"], path := Path("The pickle"))
        self._restore(file, path, state["networks"], state["transform"], pickled_method(state), state["device"])
        vars(self).update(state["attributes"], _own_networks=state["networks"] or [])

    def _content(self, fitted: Fitted | None, with_backbone: bool) -> dict[str, Any]:
        return {
            **ClassifierFile.header(),
            **described(self.method, fitted),
            "backbones": [described_backbone(backbone, with_backbone) for backbone in self.backbones],
            "images": self._images.model_dump(),
            "states": {self.method.name: stored_state(self.method)} if needs_state(self.method) else {},
            "tuned": fitted.tuned.network.state_dict() if fitted and fitted.tuned else None,
        }

    def _restore(
        self,
        file: ClassifierFile,
        path: Path,
        networks: Sequence[nn.Module | None] | None,
        transform: Transform | None,
        own_method: MethodLike | None,
        device: DeviceLike,
    ) -> None:
        method, count = restored_method(file, own_method, path), len(file.backbones)
        if networks is not None and len(networks) != count:
            raise UserError(f"{path} was fitted on {count} backbone(s), but got {len(networks)}. Give the same ones.")
        pairs = zip(file.backbones, networks or [None] * count, strict=True)
        backbones = [restored_backbone(stored, path, network, transform, device) for stored, network in pairs]
        with rebuilding(file, method, path):
            self._assemble(backbones, method, file.images, {name: dict(state) for name, state in file.states.items()})
            self._transform, tuned = transform, None
            if not file.fitted:
                return
            if file.tuned is not None:
                tuned = self.method.blank_tuned(self._embedder.backbones[0])
                names = tuned.network.state_dict()
                weights = file.tuned if isinstance(file.tuned, dict) else dict(zip(names, file.tuned, strict=True))
                tuned.network.load_state_dict(with_todays_names(tuned.network, weights))
            self._state = fitted = Fitted.restored(file.fitted, self.method, self.backbone.device, tuned)
            self._declared = fitted.declared
            if all(backbone.origin for backbone in backbones) and not transform:  # an own one may need other sizes
                fitted.require_answers(fitted.rows(self._embedder.embed([probe_image()])))
        if not fitted.scorer.is_sound():
            raise UserError(f"{path} holds a fit that diverged. Fit it again, with a lower lr.")
