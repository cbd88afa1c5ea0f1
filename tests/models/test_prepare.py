"""Stores from folders, from records that TensorFlow wrote, and from torchvision's files."""

import json
import resource
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import url_models as um
from tests.models.helpers import class_images
from tests.models.test_images import all_pixels
from url_models.data.records import read_records
from url_models.data.specification import read_specification
from url_models.data.torchvision_sets import _HELD_OUT

COUNTS = [5, 6, 7, 8]
NAMES = {str(number): f"n{number}" for number in range(4)}
SIZES = {str(number): count for number, count in enumerate(COUNTS)}


def nodes(**children):
    return [{"wn_id": name, "children_ids": below} for name, below in children.items()]


SPECIFICATIONS = {
    "DatasetSpecification": {"classes_per_split": {"TRAIN": 2, "VALID": 0, "TEST": 2}, "images_per_class": SIZES},
    "BiLevelDatasetSpecification": {
        "superclasses_per_split": {"TRAIN": 1, "VALID": 0, "TEST": 1},
        "classes_per_superclass": {"0": 2, "1": 2},
        "superclass_names": {"0": "first", "1": "second"},
        "images_per_class": SIZES,
    },
    "HierarchicalDatasetSpecification": {
        "split_subgraphs": {
            "TRAIN": nodes(n1=[], top=["n0", "n1"], n0=[]),
            "VALID": [],
            "TEST": nodes(other=["n2", "n3"], n2=[], n3=[]),
        },
        "images_per_class": {"TRAIN": {"n0": 5, "n1": 6, "top": 11}, "VALID": {}, "TEST": {"n2": 7, "n3": 8}},
    },
}


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


def write_records(tf, folder, kind, size=12):
    """Returns the pixels that TensorFlow decodes."""
    folder.mkdir(parents=True)
    spec = {"__class__": kind, "name": folder.name, "path": "/nowhere", "class_names": NAMES, **SPECIFICATIONS[kind]}
    (folder / "dataset_spec.json").write_text(json.dumps(spec))
    decoded = []
    for number, count in enumerate(COUNTS):
        with tf.io.TFRecordWriter(str(folder / f"{number}.tfrecords")) as writer:
            for pixels in class_images(np.random.default_rng(number), count, size):
                encoded = tf.io.encode_jpeg(pixels).numpy()
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(encoded)
                example.features.feature["label"].int64_list.value.append(number)
                writer.write(example.SerializeToString())
                decoded.append(tf.io.decode_jpeg(encoded, 3).numpy())
    return np.stack(decoded)


@pytest.mark.needs("tensorflow")
def test_a_whole_records_folder(tf, tmp_path, command):
    expected = [write_records(tf, tmp_path / "records" / kind, kind) for kind in sorted(SPECIFICATIONS)]
    assert "url-models prepare" in command("train", "--data", tmp_path / "records", "--out", tmp_path / "x", fails=True)
    command("prepare", tmp_path / "records", "--out", tmp_path / "stores")
    domains = [um.load_domain(path) for path in sorted((tmp_path / "stores").iterdir())]
    for domain, pixels in zip(domains, expected, strict=True):
        assert domain.class_names("test") == ["n2", "n3"]
        assert np.array_equal(all_pixels(domain), pixels)
    assert domains[0].classes[2].group == "second"
    assert domains[2].hierarchy == [["n0", "n1"], ["n2", "n3"]]


@pytest.mark.needs("tensorflow")
def test_resizing_is_meta_datasets(tf, tmp_path):
    pixels = write_records(tf, tmp_path / "big", "DatasetSpecification", 150)
    stored = all_pixels(um.load_domain(um.prepare(tmp_path / "big", tmp_path / "store")[0]))
    expected = tf.compat.v1.image.resize_bilinear(pixels, (84, 84), align_corners=True).numpy()
    assert np.abs(stored - expected).max() < 0.51


@pytest.mark.needs("tensorflow")
def test_damaged_records_are_named_and_preparing_carries_on(tf, tmp_path, monkeypatch):
    pixels = write_records(tf, records := tmp_path / "set", "DatasetSpecification")
    whole = (records / "2.tfrecords").read_bytes()
    for content, message in ((whole[:-9], "is truncated"), ((records / "0.tfrecords").read_bytes(), "holds 5.*says 7")):
        (records / "2.tfrecords").write_bytes(content)
        with pytest.raises(um.UserError, match=rf"2\.tfrecords {message}"):
            um.prepare(records, tmp_path / "store")
    with pytest.raises(um.UserError, match="unfinished"):
        um.load_domain(tmp_path / "store")
    (records / "2.tfrecords").write_bytes(whole)
    decoded = []
    monkeypatch.setattr(
        "url_models.data.records.read_records",
        lambda path, wanted: decoded.append(path.name) or read_records(path, wanted),
    )
    assert np.array_equal(all_pixels(um.load_domain(um.prepare(records, tmp_path / "store")[0])), pixels)
    assert decoded[0] == "2.tfrecords"  # finished classes are not decoded again


def test_a_store_gives_its_folders_results(folders, teachers, tmp_path):
    um.prepare(folders[0], tmp_path / "store")
    first, second = (um.evaluate(teachers[0], source, "ncc", episodes=5) for source in (folders[0], tmp_path / "store"))
    assert first["domains"] == second["domains"]
    assert np.load(tmp_path / "store/index.npy", mmap_mode="r").shape == (200, 4)
    with pytest.raises(um.UserError, match="another source, split"):
        um.prepare(folders[0], tmp_path / "store", split="test")
    um.prepare(folders[0], tmp_path / "capped", split="test", max_per_class=4)
    assert "at most 4 per class" in um.format_results(um.evaluate(teachers[0], tmp_path / "capped", "ncc", episodes=2))


@pytest.mark.slow
def test_many_classes_with_few_files_and_flat_memory(tmp_path):
    classes = [um.ImageClass(str(number), "test", 2) for number in range(2000)]
    domain = um.Domain("many", classes, lambda numbers: (np.full((80, 80, 3), n % 251, np.uint8) for n in numbers))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    tracemalloc.start()
    try:
        stored = um.load_domain(um.prepare(domain, tmp_path / "store")[0])
        assert [image[0, 0, 0] for image in stored.read(range(4000))] == [number % 251 for number in range(4000)]
        assert tracemalloc.get_traced_memory()[1] < 8e6  # the pixels take 26 MB
    finally:
        tracemalloc.stop()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_torchvision_mnist(tmp_path):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    pixels, labels = np.random.default_rng(0).integers(256, size=(20, 28, 28), dtype=np.uint8), np.arange(20) // 2
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 20, 28, 28) + pixels.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 20) + bytes(labels.tolist()))
    domain = um.load_domain(um.prepare("torchvision:MNIST", tmp_path / "store", download_to=tmp_path)[0])
    assert (domain.name, len(domain.class_names("test"))) == ("mnist", 10)
    assert np.array_equal(all_pixels(domain)[..., 0], pixels)


def test_torchvision_aircraft_is_cropped(tmp_path):
    (data := tmp_path / "fgvc-aircraft-2013b/data/images").mkdir(parents=True)
    files = {"variants": "A310\nC-47", "images_box": "1 3 2 9 6\n2 1 1 5 5"}
    for name, text in {**files, "images_variant_trainval": "1 A310", "images_variant_test": "2 C-47"}.items():
        (data.parent / f"{name}.txt").write_text(text)
        Image.new("RGB", (12, 12)).save(data / f"{1 + (name == 'variants')}.jpg")
    domain = um.load_domain(um.prepare("torchvision:aircraft", tmp_path / "store", download_to=tmp_path)[0])
    assert [(image_class.name, image_class.split) for image_class in domain.classes] == [
        ("C-47", "train"),
        ("A310", "val"),
    ]
    assert next(domain.read([1])).shape == (4, 6, 3)


@pytest.mark.parametrize("name", _HELD_OUT)
def test_torchvision_splits_are_meta_datasets(real_data, name):
    domain = read_specification(real_data / f"meta_dataset_specs/{name}_dataset_spec.json")
    for split, listed in zip(("val", "test"), _HELD_OUT[name], strict=True):
        names = {
            image_class.group or image_class.name.split(".")[0]
            for image_class in domain.classes
            if image_class.split == split
        }
        assert not listed or set(listed.split(",")) == names
