"""A classifier's file. docs/formats.md lists its keys."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from url_models.adaptation.method import Method
from url_models.adaptation.methods import MethodLike
from url_models.backbones.backbone import Backbone
from url_models.backbones.checkpoints import STATE
from url_models.backbones.checks import probe_image
from url_models.backbones.loading import BackboneLike, Transform, as_backbones
from url_models.backbones.stages import viewing
from url_models.choices import RESIZES
from url_models.classifier import examples, fitted, stored_backbone, stored_method
from url_models.classifier.examples import Examples, embed, framed
from url_models.classifier.fitted import Fitted
from url_models.classifier.learned import Learned
from url_models.devices import DeviceLike
from url_models.errors import UserError
from url_models.files import Format, PathLike
from url_models.limits import MOST
from url_models.outputs import write_tensors
from url_models.schema import one_of, or_none, whole

CLASSIFIER = Format(
    "classifier",
    4,
    {
        **stored_backbone.SCHEMA,
        **fitted.SCHEMA,
        "other_backbones?": [stored_backbone.SCHEMA],
        "bit_depth?": or_none(whole(8, 16)),
        "resize?": one_of([None, *RESIZES]),
        "image_size?": or_none(whole(1, MOST["image_size"])),
        "tuned": list | None,
        "method": stored_method.SCHEMA,
        "states?": {str: STATE},
        "support?": {**examples.SCHEMA, "labels": Tensor, "pile": Tensor | None},
    },
    "Copy it again, or fit it again.",
)


class Stored(NamedTuple):
    backbones: list[Backbone]
    method: Method
    learned: Learned
    bit_depth: int | None
    resize: str | None
    image_size: int | None


def write(path: PathLike, stored: Stored, with_backbone: bool) -> None:
    method, learned = stored.method, stored.learned
    first, *others = (stored_backbone.described(each, with_backbone) for each in stored.backbones)
    content = {
        "format": CLASSIFIER.newest,
        "kind": "classifier",
        **first,
        "other_backbones": others,
        "bit_depth": stored.bit_depth,
        "resize": stored.resize,
        "image_size": stored.image_size and int(stored.image_size),
        "tuned": learned.tuned and list(learned.tuned.network.state_dict().values()),
        "method": stored_method.described(method),
        "states": {method.name: method.stored_state()} if method.has_state else {},
        **learned.fitted.state(method),
    }
    if learned.examples:
        content["support"] = vars(learned.examples) | {"labels": learned.labels, "pile": learned.pile}
    write_tensors(path, content)


def read(
    path: Path,
    sources: BackboneLike | Sequence[BackboneLike] | None,
    transform: Transform | None,
    own_method: MethodLike | None,
    device: DeviceLike,
) -> Stored:
    content = CLASSIFIER.read_tensors(path)
    method = stored_method.restored(content["method"], own_method, CLASSIFIER, path)
    described = [content, *({"format": content["format"], **each} for each in content.get("other_backbones", []))]
    given: list[Any] = [None] * len(described) if sources is None else as_backbones(sources, transform, device)
    if len(given) != len(described):
        raise UserError(f"{path} was fitted on {len(described)} backbone(s), but got {len(given)}. Give the same ones.")
    backbones = [
        stored_backbone.restored(each, path, source, transform, device)
        for each, source in zip(described, given, strict=True)
    ]
    resize, image_size = content.get("resize", "backbone"), content.get("image_size")
    with stored_method.as_damage(method, CLASSIFIER, path):
        seeing = [framed(each, resize, image_size) for each in backbones]
        method = method.ready_for(seeing, content.get("states", {}))
        learned = _learned(content, method, seeing)
        if all(each.origin for each in backbones) and not transform:  # a caller's own may follow the image's size
            learned.fitted.require_answers(method.rows_of(*embed(learned.predicting(), [probe_image()], None)))
    if not learned.fitted.scorer.is_sound():
        raise UserError(f"{path} holds a fit that diverged. Fit it again, with a lower lr.")
    return Stored(backbones, method, learned, content.get("bit_depth"), resize, image_size)


def _learned(content: dict[str, Any], method: Method, backbones: list[Backbone]) -> Learned:
    tuned, device, support = None, backbones[0].device, content.get("support")
    if content["tuned"] is not None:
        tuned = method.blank_tuned(backbones[0])
        tuned.network.load_state_dict(dict(zip(tuned.network.state_dict(), content["tuned"], strict=True)))
    viewers = [viewing(each, bool(support and support["views"])) for each in backbones]
    learned = Learned(viewers, tuned, Fitted.from_state(content, method, device))
    if support:
        features, views = ([each.to(device) for each in support[kind]] for kind in ("features", "views"))
        learned.examples = Examples(features, views, support["names"], support["thumbnails"], support["aspects"])
        learned.labels = support["labels"].to(device)
        learned.pile = None if support["pile"] is None else support["pile"].to(device)
        if (
            len(
                {
                    len(each)
                    for each in (
                        *features,
                        *views,
                        *(support[key] for key in ("names", "thumbnails", "aspects", "labels")),
                    )
                }
            )
            > 1
        ):
            raise ValueError("the parts of its support set differ in length")
    return learned
