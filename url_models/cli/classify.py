"""`fit`, `predict`, `review`, `add`, `remove`, `score` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import url_models as um
from url_models.classifier import DEFAULT_BACKBONE, DEFAULT_NAMES_BACKBONE, DEFAULT_TEXT_BACKBONE, THRESHOLD
from url_models.cli.shared import BACKBONE_HELP, METHODS_HELP, Amp, BitDepth, Device, SkipUnreadable
from url_models.errors import UserError, printable, some_of
from url_models.progress import note

if TYPE_CHECKING:
    from url_models.classifier.classifier import Classifier
    from url_models.classifier.fit.estimate import AccuracyEstimate

_LABELLED_HELP = "A folder with one folder of images for each class, or a CSV of path,label or text,label."
Model = Annotated[Path, Argument(help="A file from fit.")]
OwnMethod = Annotated[str | None, Option(help="Your own method again, as module:name, if fit had one.")]
WithBackbone = Annotated[bool, Option("--with-backbone", help="Store a pretrained backbone too, to load offline.")]
LiteralLabels = Annotated[
    bool, Option("--literal-labels", help="Take a and A, 1 and 01, or NA as classes of their own.")
]
_RESIZE_HELP = "squash and pad keep the whole image, crop keeps its middle, and backbone is the backbone's own way."
_BACKBONES = f"{DEFAULT_BACKBONE}; for names, {DEFAULT_NAMES_BACKBONE}; for texts, {DEFAULT_TEXT_BACKBONE}"
_CLASS_HELP = "A class that needs no example, as NAME or NAME=DESCRIPTION. Repeatable. It implies --names."


def fit(
    out: Annotated[Path, Option(help="The classifier's file.")],
    support: Annotated[Path | None, Argument(help=f"{_LABELLED_HELP} With --class, it may be left out.")] = None,
    names: Annotated[bool, Option("--names", help="Let the words of the classes' names help.")] = False,
    classes: Annotated[list[str] | None, Option("--class", help=_CLASS_HELP)] = None,
    multi_label: Annotated[
        bool, Option("--multi-label", help="An example may have several rows, or no label.")
    ] = False,
    text: Annotated[bool, Option("--text", help="Classify short texts, and not images.")] = False,
    backbone: Annotated[list[str] | None, Option(help=f"{BACKBONE_HELP} Repeatable.", show_default=_BACKBONES)] = None,
    method: Annotated[str, Option(help=f"With any options, as in mokd:gamma=1. {METHODS_HELP}")] = "auto",
    unlabelled: Annotated[
        Path | None, Option(help="A folder of images, or a file of texts, to learn from too.")
    ] = None,
    resize: Annotated[str | None, Option(help=_RESIZE_HELP, show_default="squash")] = None,
    image_size: Annotated[int | None, Option(help="The input's side.", show_default="the backbone's")] = None,
    with_backbone: WithBackbone = False,
    device: Device = None,
    amp: Amp = False,
    skip_unreadable: SkipUnreadable = False,
    literal_labels: LiteralLabels = False,
    bit_depth: BitDepth = None,
) -> None:
    """Fit a classifier on a few labelled images or texts, on the classes' names, or on both."""
    if support is None and not classes:
        raise UserError("Give labelled examples, or name the classes with --class.")
    if text and (resize or image_size or bit_depth or with_backbone or len(backbone or ()) > 1):
        raise UserError(
            "--resize, --image-size, --bit-depth, --with-backbone and several backbones are only for images."
        )
    # All that can be checked without the backbone comes first.
    kind: Any = um.TextClassifier if text else um.FewShotClassifier
    described = _described(classes or [])
    reading = {} if text else {"bit_depth": bit_depth, "skip_unreadable": skip_unreadable}
    items, labels = [], []
    if support:
        items, labels = kind.read_examples(
            support, classes=described, multi_label=multi_label, literal_labels=literal_labels, **reading
        )
    if not multi_label and len(found := {*described, *map(str, labels)}) < 2:
        raise UserError(
            f"{support or '--class'} has only the class {some_of(map(repr, found))}, and a classifier needs at least 2."
        )
    options = {"method": method, "names": described or names, "device": device, "amp": amp}
    if text:
        model = kind(*backbone or (), **options)
    else:
        model = kind(backbone or None, bit_depth=bit_depth, resize=resize, image_size=image_size, **options)
    model.check_save(out, [path for path in (support, unlabelled, *items) if isinstance(path, Path)])
    model.fit(
        items,
        labels,
        unlabelled=unlabelled,
        multi_label=multi_label,
        skip_unreadable=skip_unreadable,
        literal_labels=True,
    )
    model.save(out, with_backbone=with_backbone)
    basis = f"{len(items)} {model.noun}s" + f" and {model.unlabelled_count_} unlabelled ones" * bool(unlabelled)
    if described or names:
        basis = f"their names, with {basis}" if items or unlabelled else "their names"
    print(printable(f"Fitted {len(model.classes_)} classes on {basis}, and saved {out}"))
    _print_estimate(model)


def _described(classes: list[str]) -> dict[str, str | None]:
    parts = [entry.partition("=") for entry in classes]
    described = {label: words if has_words else None for label, has_words, words in parts}
    if len(described) < len(parts):
        labels = [label for label, _, _ in parts]
        raise UserError(f"The class {max(labels, key=labels.count)!r} is named twice. Give it once.")
    return described


def _print_estimate(model: "Classifier[Any, Any]") -> None:
    plural, is_several = f"{model.noun}s", model.thresholds_ is not None
    with_examples = set(model.classes_.tolist() if is_several else model.labels_.tolist())
    bare = [label for label in model.classes_.tolist() if label not in with_examples]
    if found := model.estimate_:
        interval = f"95% interval {found.low:.0f}–{found.high:.0f}%"
        measure = "share with every label right" if is_several else "accuracy"
        print(f"Estimated {measure}: {found.accuracy:.0f}% ({interval}; cross-validated on {found.tested} {plural})")
        _print_recall(found)
        if untested := [label for label in found.untested if label not in bare]:
            print(printable(f"Not tested, since that takes 2 different {plural}: {some_of(untested)}"))
    elif model.method.needs_images:
        print(f"No accuracy estimate: it would take five more runs of {model.method.name}.")
    elif not with_examples:
        print(
            f"With no example, the accuracy can't be estimated, and --unknown can't refuse {plural} of other classes."
        )
    else:
        print(f"No accuracy estimate: that takes 6 {plural} that are not near-duplicates, in classes with 2 or more.")
    if bare and with_examples:
        print(printable(f"Known only by name, and so not tested: {some_of(bare)}"))


def _print_recall(found: "AccuracyEstimate") -> None:
    tested = sorted((recall, str(label)) for label, recall in found.recall.items() if recall is not None)
    print(printable(f"Recall, lowest first: {some_of((f'{label} {recall:.0f}%' for recall, label in tested), 20)}"))


def predict(
    model: Model,
    images: Annotated[list[Path], Argument(help="Image files, or folders of them. Or files of texts.")],
    out: Annotated[Path, Option(help="A CSV of path, label and confidence.")] = Path("predictions.csv"),
    unknown: Annotated[str | None, Option(help="A label for images of none of the classes. Adds a column.")] = None,
    threshold: Annotated[
        float | None, Option(help="The familiarity below which an image is --unknown.", show_default=str(THRESHOLD))
    ] = None,
    copy_to: Annotated[Path | None, Option(help="Also copy each image into its label's folder, within this.")] = None,
    method: OwnMethod = None,
    device: Device = None,
    amp: Amp = False,
    skip_unreadable: SkipUnreadable = False,
) -> None:
    """Classify images or texts."""
    if threshold is not None and unknown is None:
        raise UserError("--threshold decides which images get the --unknown label, so give that too.")
    classifier = um.load_classifier(model, method=method, device=device, amp=amp)
    threshold = THRESHOLD if threshold is None else threshold
    count = um.write_predictions(
        classifier, images, out, skip_unreadable=skip_unreadable, unknown=unknown, threshold=threshold, copy_to=copy_to
    )
    note(f"Wrote {count} predictions to {out}" + f", and copies to {copy_to}" * bool(copy_to))


def review(
    model: Model,
    out: Annotated[Path, Option(help="The page.")] = Path("review.html"),
    unlabelled: Annotated[Path | None, Option(help="Images or texts from which to pick those to label next.")] = None,
    method: OwnMethod = None,
    device: Device = None,
    amp: Amp = False,
    skip_unreadable: SkipUnreadable = False,
) -> None:
    """Write a page in which to check labels and give new ones. It saves a CSV for add."""
    from url_models.storage.writer import claim

    classifier = um.load_classifier(model, method=method, device=device, amp=amp)
    claim(out, "review", classifier.files)
    found = classifier.review(unlabelled, skip_unreadable=skip_unreadable)
    print(printable(f"Wrote {found.save(out)}"))
    print(
        f"Labels to check: {len(found.wrong_labels)}. To label next: {len(found.to_label)}. "
        f"Groups of duplicates: {len(found.duplicates)}."
    )


def add(
    model: Model,
    more: Annotated[Path, Argument(help=f"{_LABELLED_HELP} Or the corrections that a review page saved.")],
    out: Annotated[Path, Option(help="The new classifier's file, which may be the old one.")],
    with_backbone: WithBackbone = False,
    method: OwnMethod = None,
    device: Device = None,
    amp: Amp = False,
    skip_unreadable: SkipUnreadable = False,
    literal_labels: LiteralLabels = False,
) -> None:
    """Give a classifier more examples, classes or corrections, without embedding the old ones again."""

    from url_models.storage.writer import in_turn

    with in_turn(out):  # so that of two at once, the second starts from the first one's result
        classifier = um.load_classifier(model, method=method, device=device, amp=amp)
        classifier.check_save(out, [more])
        classifier.add(more, skip_unreadable=skip_unreadable, literal_labels=literal_labels)
        _save_changed(classifier, out, with_backbone)


def remove(
    model: Model,
    out: Annotated[Path, Option(help="The new classifier's file.")],
    images: Annotated[list[Path] | None, Argument(help="Image files, or folders of them. Or files of texts.")] = None,
    classes: Annotated[list[str] | None, Option("--class", help="A whole class. Repeatable.")] = None,
    with_backbone: WithBackbone = False,
    method: OwnMethod = None,
    device: Device = None,
) -> None:
    """Take examples or classes out of a classifier, with no embedding."""
    if not images and not classes:
        raise UserError("Give the examples to remove, or a --class.")

    classifier = um.load_classifier(model, method=method, device=device)
    classifier.check_save(out, [model, *(images or ())])
    _save_changed(classifier.remove(images or None, classes=classes or None), out, with_backbone)


def _save_changed(model: "Classifier[Any, Any]", out: Path, with_backbone: bool) -> None:
    model.save(out, with_backbone=with_backbone)
    print(printable(f"Saved {out}, with {len(model.classes_)} classes and {len(model.labels_)} examples"))
    _print_estimate(model)


def score(
    model: Model,
    labelled: Annotated[Path, Argument(help=_LABELLED_HELP)],
    method: OwnMethod = None,
    device: Device = None,
    amp: Amp = False,
    skip_unreadable: SkipUnreadable = False,
    literal_labels: LiteralLabels = False,
) -> None:
    """Measure a classifier's accuracy on labelled examples that it has not seen."""
    classifier = um.load_classifier(model, method=method, device=device, amp=amp)
    found = classifier.measure(labelled, skip_unreadable=skip_unreadable, literal_labels=literal_labels)
    measure = "Accuracy" if classifier.thresholds_ is None else "Every label right"
    interval = f"95% interval {found.low:.0f}–{found.high:.0f}%"
    print(f"{measure}: {found.accuracy:.1f}% ({interval}; {found.tested} {classifier.noun}s)")
    _print_recall(found)


def export(
    model: Model, out: Annotated[Path, Option(help="A name that ends in .onnx or .pt2.")], method: OwnMethod = None
) -> None:
    """Write one graph from uint8 pixels to probabilities and familiarity."""
    if not isinstance(classifier := um.load_classifier(model, method=method, device="cpu"), um.FewShotClassifier):
        raise UserError(f"{model} classifies texts, and a graph can't hold its tokenizer. Load it with TextClassifier.")
    note(f"Wrote {classifier.export(out)}")
