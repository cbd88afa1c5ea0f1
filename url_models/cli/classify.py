"""`fit` and `predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import url_models as um
from url_models.classifier.model import DEFAULT_BACKBONE, read_support_folder
from url_models.cli.shared import BACKBONE_HELP, METHODS_HELP, BitDepth, Device, SkipUnreadable
from url_models.errors import printable
from url_models.limits import require_at_least
from url_models.outputs import claim
from url_models.progress import note


def fit(
    support: Annotated[Path, Argument(help="A folder with one folder of examples for each class.")],
    out: Annotated[Path, Option(help="The classifier's file.")],
    backbone: Annotated[
        list[str] | None, Option(help=f"{BACKBONE_HELP} Repeatable.", show_default=DEFAULT_BACKBONE)
    ] = None,
    method: Annotated[str, Option(help=f"With any options, as in mokd:gamma=1. {METHODS_HELP}")] = "auto",
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
    bit_depth: BitDepth = None,
) -> None:
    """Fit a classifier on a few labelled images."""
    require_at_least(8, bit_depth=bit_depth)
    images, labels = read_support_folder(support, skip_unreadable, bit_depth)
    model = um.FewShotClassifier(backbone or DEFAULT_BACKBONE, method, device=device, bit_depth=bit_depth)
    claim(out, "classifier", [*images, *model.files])
    model.fit(images, labels).save(out)
    print(printable(f"Fitted {len(model.classes_)} classes on {len(images)} images, and saved {out}"))
    if found := model.estimate_:
        interval = f"95% interval {found.low:.0f}–{found.high:.0f}%"
        print(f"Estimated accuracy: {found.accuracy:.0f}% ({interval}; cross-validated on {found.tested} images)")
    elif model.method.needs_images:
        print(f"No accuracy estimate: it would take five more runs of {model.method.name}.")
    else:
        print("No accuracy estimate: that takes at least 6 images in classes with 2 or more.")


def predict(
    model: Annotated[Path, Argument(help="A file from fit.")],
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    out: Annotated[Path, Option(help="A CSV of path, label and confidence.")] = Path("predictions.csv"),
    method: Annotated[str | None, Option(help="Your own method again, as module:name, if fit had one.")] = None,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
) -> None:
    """Classify images."""
    classifier = um.FewShotClassifier.load(model, method=method, device=device)
    note(f"Wrote {um.write_predictions(classifier, images, out, skip_unreadable=skip_unreadable)} predictions to {out}")
