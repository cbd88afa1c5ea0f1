"""`fit`, `predict`, `review`, `add`, `score` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import url_models as um
from url_models.classifier import DEFAULT_BACKBONE, THRESHOLD
from url_models.cli.shared import BACKBONE_HELP, METHODS_HELP, BitDepth, Device, SkipUnreadable
from url_models.errors import UserError, printable
from url_models.progress import note

Labelled = Annotated[Path, Argument(help="A folder with one folder of images for each class, or a CSV of path,label.")]
Model = Annotated[Path, Argument(help="A file from fit.")]
OwnMethod = Annotated[str | None, Option(help="Your own method again, as module:name, if fit had one.")]
WithBackbone = Annotated[bool, Option("--with-backbone", help="Store a pretrained backbone too, to load offline.")]
LiteralLabels = Annotated[
    bool, Option("--literal-labels", help="Take a and A, 1 and 01, or NA as classes of their own.")
]
_RESIZE_HELP = "squash and pad keep the whole image, crop keeps its middle, and backbone is the backbone's own way."


def fit(
    support: Labelled,
    out: Annotated[Path, Option(help="The classifier's file.")],
    backbone: Annotated[
        list[str] | None, Option(help=f"{BACKBONE_HELP} Repeatable.", show_default=DEFAULT_BACKBONE)
    ] = None,
    method: Annotated[str, Option(help=f"With any options, as in mokd:gamma=1. {METHODS_HELP}")] = "auto",
    unlabelled: Annotated[Path | None, Option(help="A folder of images without labels, to learn from too.")] = None,
    resize: Annotated[str | None, Option(help=_RESIZE_HELP, show_default="squash")] = None,
    image_size: Annotated[int | None, Option(help="The input's side.", show_default="the backbone's")] = None,
    with_backbone: WithBackbone = False,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
    literal_labels: LiteralLabels = False,
    bit_depth: BitDepth = None,
) -> None:
    """Fit a classifier on a few labelled images."""
    from url_models.classifier.sources import labelled, read_unlabelled
    from url_models.data.images import ImageReader
    from url_models.storage.writer import claim

    reader = ImageReader(bit_depth, skip_unreadable)
    images, labels = labelled(support, None, reader, literal=literal_labels)
    if len(set(labels)) < 2:
        raise UserError(f"{support} has only the class {str(labels[0])!r}, and a classifier needs at least 2.")
    others = None if unlabelled is None else read_unlabelled(unlabelled, reader)
    model = um.FewShotClassifier(
        backbone or DEFAULT_BACKBONE, method, device=device, bit_depth=bit_depth, resize=resize, image_size=image_size
    )
    claim(out, "classifier", [support, *images, *(others or ()), *model.files])
    model.fit(images, labels, unlabelled=others, literal_labels=True).save(out, with_backbone=with_backbone)
    more = f" and {len(others)} unlabelled ones" if others else ""
    print(printable(f"Fitted {len(model.classes_)} classes on {len(images)} images{more}, and saved {out}"))
    _print_estimate(model)


def _print_estimate(model: "um.FewShotClassifier") -> None:
    if found := model.estimate_:
        interval = f"95% interval {found.low:.0f}–{found.high:.0f}%"
        print(f"Estimated accuracy: {found.accuracy:.0f}% ({interval}; cross-validated on {found.tested} images)")
    elif model.method.needs_images:
        print(f"No accuracy estimate: it would take five more runs of {model.method.name}.")
    else:
        print("No accuracy estimate: that takes 6 images that are not near-duplicates, in classes with 2 or more.")


def predict(
    model: Model,
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    out: Annotated[Path, Option(help="A CSV of path, label and confidence.")] = Path("predictions.csv"),
    unknown: Annotated[str | None, Option(help="A label for images of none of the classes. Adds a column.")] = None,
    threshold: Annotated[
        float | None, Option(help="The familiarity below which an image is --unknown.", show_default=str(THRESHOLD))
    ] = None,
    method: OwnMethod = None,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
) -> None:
    """Classify images."""
    if threshold is not None and unknown is None:
        raise UserError("--threshold decides which images get the --unknown label, so give that too.")
    classifier = um.FewShotClassifier.load(model, method=method, device=device)
    threshold = THRESHOLD if threshold is None else threshold
    count = um.write_predictions(
        classifier, images, out, skip_unreadable=skip_unreadable, unknown=unknown, threshold=threshold
    )
    note(f"Wrote {count} predictions to {out}")


def review(
    model: Model,
    out: Annotated[Path, Option(help="The page.")] = Path("review.html"),
    unlabelled: Annotated[Path | None, Option(help="A folder from which to pick images to label next.")] = None,
    method: OwnMethod = None,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
) -> None:
    """Write a page of confusions, likely wrong labels, duplicates, and what to label next."""
    from url_models.storage.writer import claim

    classifier = um.FewShotClassifier.load(model, method=method, device=device)
    claim(out, "review", classifier.files)
    found = classifier.review(unlabelled, skip_unreadable=skip_unreadable)
    print(printable(f"Wrote {found.save(out)}"))
    print(f"Labels to check: {len(found.wrong_labels)}. Groups of duplicates: {len(found.duplicates)}.")


def add(
    model: Model,
    more: Labelled,
    out: Annotated[Path, Option(help="The new classifier's file, which may be the old one.")],
    with_backbone: WithBackbone = False,
    method: OwnMethod = None,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
    literal_labels: LiteralLabels = False,
) -> None:
    """Give a classifier more examples or classes, without embedding the old ones again."""
    from url_models.storage.writer import claim

    classifier = um.FewShotClassifier.load(model, method=method, device=device)
    claim(out, "classifier", [more, *classifier.files])
    classifier.add(more, skip_unreadable=skip_unreadable, literal_labels=literal_labels).save(
        out, with_backbone=with_backbone
    )
    print(printable(f"Saved {out}, with {len(classifier.classes_)} classes"))
    _print_estimate(classifier)


def score(
    model: Model,
    labelled: Labelled,
    method: OwnMethod = None,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
    literal_labels: LiteralLabels = False,
) -> None:
    """Measure a classifier's accuracy on labelled images that it has not seen."""
    from url_models.classifier import sources
    from url_models.classifier.estimate import with_interval
    from url_models.data.images import ImageReader

    classifier = um.FewShotClassifier.load(model, method=method, device=device)
    reader = ImageReader(classifier.bit_depth, skip_unreadable)
    images, labels = sources.labelled(labelled, None, reader, classifier.classes_.tolist(), literal_labels)
    found = with_interval(round(classifier.score(images, labels, literal_labels=True) * len(images)), len(images))
    print(f"Accuracy: {found.accuracy:.1f}% (95% interval {found.low:.0f}–{found.high:.0f}%; {found.tested} images)")


def export(
    model: Model, out: Annotated[Path, Option(help="A name that ends in .onnx or .pt2.")], method: OwnMethod = None
) -> None:
    """Write one graph from uint8 pixels to probabilities and familiarity."""
    note(f"Wrote {um.FewShotClassifier.load(model, method=method, device='cpu').export(out)}")
