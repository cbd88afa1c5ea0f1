"""`prepare NAME:FOLDER`, on small stand-ins in each download's layout, with a folder for Meta-Dataset's repository."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import url_models as um
from tests.models.helpers import class_images
from url_models.data import meta_dataset_files

pytestmark = pytest.mark.usefixtures("repository")
PHOTOS = class_images(np.random.default_rng(0), 8, 30)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("repository/dataset_specs").mkdir(parents=True)
    monkeypatch.setattr(meta_dataset_files, "REPOSITORY", (tmp_path / "repository").as_uri())


def specify(name, train, test):
    """One training class and one test class, each a name and a size."""
    spec = {"__class__": "DatasetSpecification", "name": name, "classes_per_split": {"TRAIN": 1, "VALID": 0, "TEST": 1}}
    spec |= {"class_names": {0: train[0], 1: test[0]}, "images_per_class": {0: train[1], 1: test[1]}}
    Path(f"repository/dataset_specs/{name}_dataset_spec.json").write_text(json.dumps(spec))


def as_jpeg(image):
    image.convert("RGB").save(buffer := io.BytesIO(), "JPEG")
    return np.array(Image.open(buffer))


def photo(path, number, mode="RGB", **options):
    """Writes a file, and returns the pixels that Meta-Dataset's records would hold of it."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(PHOTOS[number]).convert(mode).save(path, **{"format": "JPEG", "quality": 95} | options)
    with Image.open(path) as image:
        return np.array(image) if mode == "RGB" and image.format == "JPEG" else as_jpeg(image)


def birds():
    specify("cu_birds", ("190.Red_cockaded_Woodpecker", 1), ("014.Indigo_Bunting", 2))
    (turned := Image.Exif())[0x0112] = 6
    images = Path("download/CUB_200_2011/images")
    expected = [
        photo(images / "190.Red_cockaded_Woodpecker/a.jpg", 0, exif=turned),
        photo(images / "014.Indigo_Bunting/Indigo_0001.jpg", 1, "L"),
        photo(images / "014.Indigo_Bunting/Indigo_0002.jpg", 2),
    ]
    for clutter in ("._Indigo_0001.jpg", "Thumbs.db"):
        (images / "014.Indigo_Bunting" / clutter).write_text("")
    return expected, images / "014.Indigo_Bunting/Indigo_0002.jpg"


def quickdraw():
    specify("quickdraw", ("The Eiffel Tower", 2), ("hedgehog", 3))
    rows = np.random.default_rng(0).integers(0, 256, (5, 784), np.uint8)
    Path("download").mkdir()
    np.save("download/The Eiffel Tower.npy", rows[:2])
    np.save("download/hedgehog.npy", rows[2:])
    return [as_jpeg(Image.fromarray(row.reshape(28, 28))) for row in rows], Path("download/hedgehog.npy")


def fungi():
    specify("fungi", ("0001.Amanita var. rubescens ", 1), ("0000.Amanita var. rubescens ", 3))
    files = [f"images/{name}.JPG" for name in ("17_Amanita/ø", "12_Amanita/z", "12_Amanita/a", "12_Amanita/m")]
    expected = [photo(f"download/{file}", number) for number, file in enumerate(files)]
    for part, numbers in (("train", [1, 0, 2]), ("val", [3])):
        images = [{"id": 50 - number, "file_name": files[number]} for number in numbers]
        notes = [{"image_id": 50 - number, "category_id": int(number == 0)} for number in reversed(numbers)]
        content = json.dumps({"images": images, "annotations": notes}, ensure_ascii=False)
        Path(f"download/{part}.json").write_text(content, "utf-8")
    return expected, Path("download", files[2])


def mscoco():
    specify("mscoco", ("person", 1), ("hot dog", 3))
    first, second = (photo(f"download/train2017/0000000000{number}.jpg", number - 70) for number in (71, 72))
    objects = [  # an image, a category, a box, and its rows and columns once it has grown by a fifth
        (72, 58, [10.2, 5.2, 10, 20], np.s_[3:28, 9:22]),
        (71, 1, [0.3, 20, 5, 10], np.s_[18:30, 0:6]),  # cut off by two edges
        (71, 58, [7.2, 7.2, 0, 0], np.s_[7:8, 7:8]),
        (71, 58, [0, 0, 30, 30], np.s_[:, :]),
    ]
    notes = [{"image_id": image, "category_id": category, "bbox": box} for image, category, box, _ in objects]
    Path("download/annotations").mkdir()
    categories = [{"id": 1, "name": "person"}, {"id": 58, "name": "hot dog"}]
    Path("download/annotations/instances_train2017.json").write_text(
        json.dumps({"categories": categories, "annotations": notes})
    )
    crops = [as_jpeg(Image.fromarray((first if image == 71 else second)[part])) for image, _, _, part in objects]
    return [crops[number] for number in (1, 0, 2, 3)], Path("download/train2017/000000000072.jpg")


def ilsvrc_2012():
    """One class is unpacked, and the other is still in its archive. The first two files of each are duplicates."""
    leaves = {"TRAIN": "n01", "TEST": "n02"}
    spec = {"__class__": "HierarchicalDatasetSpecification", "name": "ilsvrc_2012", "class_names": {0: "n01", 1: "n02"}}
    spec["images_per_class"] = {split: {name: 2} for split, name in leaves.items()}
    spec["split_subgraphs"] = {"VALID": []} | {
        split: [{"wn_id": "n00", "children_ids": [name]}, {"wn_id": name, "children_ids": []}]
        for split, name in leaves.items()
    }
    Path("repository/dataset_specs/ilsvrc_2012_dataset_spec.json").write_text(json.dumps(spec))
    for other, names in {
        "CUBirds": ["n01_1"],
        "Caltech101": ["n01_2", "n02_1"],
        "Caltech256": ["n02_2", "n01_1"],
    }.items():
        lines = ["## A heading", *(f"{name[:3]}/{name}.JPEG  # other/n01_9.JPEG" for name in names)]
        Path(f"repository/ImageNet_{other}_duplicates.txt").write_text("\n".join(lines) + "\n")
    root, expected = Path("download/ILSVRC2012_img_train"), []
    for name in leaves.values():
        for number in (1, 2):
            photo(root / name / f"{name}_{number}.JPEG", number)
        expected += [
            photo(root / name / f"{name}_10.JPEG", 3, "CMYK"),
            photo(root / name / f"{name}_9.JPEG", 4, format="PNG"),
        ]
    with tarfile.open(root / "n02.tar", "w") as archive:
        for file in sorted((root / "n02").iterdir(), reverse=True):
            archive.add(file, file.name)
    shutil.rmtree(root / "n02")
    return expected, root / "n02.tar"


each_download = pytest.mark.parametrize("download", [birds, quickdraw, fungi, mscoco, ilsvrc_2012])


def prepare(download, **options):
    name = "cu_birds" if download is birds else download.__name__
    (store,) = um.prepare(f"{name}:download", "store", download_to="cache", **options)
    return um.load_domain(store)


@each_download
def test_the_pixels_and_their_order_are_meta_datasets(download):
    expected, _ = download()
    domain = prepare(download)
    assert [image_class.split for image_class in domain.classes] == ["train", "test"]
    assert domain.starts[-1] == len(expected) and domain.shrunk_to is None
    assert all(map(np.array_equal, domain.read(range(len(expected))), expected))
    assert domain.hierarchy == ([["n01"], ["n02"]] if download is ilsvrc_2012 else [])
    shutil.rmtree("repository")  # the lists are kept
    assert prepare(download).classes == domain.classes


@each_download
def test_a_missing_file_is_named_before_any_work_unless_its_split_is_not_wanted(download):
    _, file = download()
    file.unlink()
    with pytest.raises(um.UserError, match=r"in 1 of 2 classes: .* has \d of its \d images") as refusal:
        prepare(download)
    assert f"(see {file.parent if download is birds else file.with_suffix('')}" in str(refusal.value)
    assert not Path("store").exists()
    assert len(prepare(download, split="train", max_per_class=1).classes) == 1


@each_download
def test_a_file_that_is_cut_short_is_named_and_a_whole_one_carries_on(download):
    expected, file = download()
    whole = file.read_bytes()
    file.write_bytes(whole[: 700 if download is ilsvrc_2012 else -100])
    with pytest.raises(um.UserError, match=f"{file.name} is cut short"):
        prepare(download)
    file.write_bytes(whole)
    assert all(map(np.array_equal, prepare(download).read(range(len(expected))), expected))


def test_what_was_never_downloaded_is_named(command):
    Path("download").mkdir()

    def refusal(source):
        return command("prepare", source, "--out", "store", "--download-to", "cache", fails=True)

    assert "Download train2017.zip" in refusal("mscoco:download")
    assert "elsewhere is not a folder" in refusal("fungi:elsewhere")
    assert "Did you mean 'cu_birds'" in refusal("birds:download")
    assert (
        "quickdraw_dataset_spec.json" in (message := refusal("quickdraw:download"))
        and "in cache/meta-dataset" in message
    )
    fungi()
    Path("download/val.json").write_text('{"images": [')
    assert "val.json is not valid JSON" in refusal("fungi:download")
    Path("download/val.json").unlink()
    assert "train_val_annotations.tgz" in refusal("fungi:download")
