"""Folders and images as people keep them."""

import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

import url_models as um
from tests.models.helpers import write_classes
from url_models.data import images
from url_models.data.images import read_image

GREY = np.random.default_rng(0).integers(256, size=(6, 9), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(256, size=(6, 9, 3), dtype=np.uint8)


def all_pixels(domain):
    return np.stack(list(domain.read(range(domain.starts[-1]))))


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        *((f"a.{suffix}", Image.fromarray(COLOUR), COLOUR) for suffix in ("PNG", "bmp", "ppm", "tiff", "webp", "gif")),
        ("grey.png", Image.fromarray(GREY), GREY[..., None]),
        ("one-bit.png", Image.fromarray(GREY > 99), 255 * (GREY > 99)[..., None]),
        ("palette.png", Image.fromarray(GREY).convert("P"), GREY[..., None]),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("deep.tif", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("alpha.png", Image.fromarray(np.dstack([0 * COLOUR, GREY])), 255 - GREY[..., None]),
    ],
)
def test_every_form_gives_the_clean_pixels(tmp_path, name, image, expected):
    image.save(tmp_path / name, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), np.broadcast_to(expected, (6, 9, 3)))


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png"), COLOUR)


def test_clutter_links_and_split_names_change_nothing(tmp_path):
    names = ["café [1]", "b b", "c"]
    clean = write_classes(
        tmp_path / "clean", {f"{split}/{name}{split}": 3 for split in ("train", "val") for name in names}
    )
    messy = shutil.copytree(clean, tmp_path / "messy/unpacked")
    (messy / "train").rename(messy / "TRAIN")
    (messy / "val").rename(messy / "Validation")
    (messy / "TRAIN/café [1]train").rename(messy / unicodedata.normalize("NFD", "TRAIN/café [1]train"))
    (messy / "TRAIN/ctrain").rename(tmp_path / "elsewhere")
    (messy / "TRAIN/ctrain").symlink_to(tmp_path / "elsewhere")
    shutil.copytree(clean, messy / "__MACOSX")
    for name in ("Thumbs.db", "._00.png", "notes.txt"):
        (messy / "TRAIN/b btrain" / name).write_text("x")
    first, second = um.load_domain(clean), um.load_domain(tmp_path / "messy")
    assert first.classes == second.classes
    assert np.array_equal(all_pixels(first), all_pixels(second))


def test_undeclared_splits_follow_the_names(tmp_path):
    domain = um.load_domain(write_classes(tmp_path / "a", {f"class {number}": 1 for number in range(40)}))
    assert [len(domain.class_names(split)) for split in ("train", "val", "test")] == [28, 6, 6]
    assert domain.evaluation_split() == "test"
    assert um.load_domain(write_classes(tmp_path / "b", dict.fromkeys("abcdefgh", 1))).evaluation_split() == "all"


def test_unreadable_images_are_named_or_counted(tmp_path, monkeypatch):
    root = write_classes(tmp_path / "a", {"x": 2, "y": 2})
    (root / "x/cut.png").write_bytes((root / "x/00.png").read_bytes()[:80])
    Image.fromarray(GREY).save(root / "y/pages.tif", save_all=True, append_images=[Image.fromarray(GREY)])
    for name in ("x/cut.png", "y/pages.tif"):
        with pytest.raises(um.UserError, match=name):
            read_image(root / name)
    with pytest.warns(UserWarning, match="Skipped 2"):
        assert um.load_domain(root, skip_unreadable=True).starts[-1] == 4
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    with pytest.raises(um.UserError, match=r"00\.png.*limit of 100 pixels"):
        read_image(root / "x/00.png")


def test_real_omniglot_has_meta_datasets_split(real_data):
    domain = um.load_domain(real_data / "omniglot")
    assert [len(domain.class_numbers(split)) for split in ("train", "val", "test")] == [883, 81, 659]
    for episode in um.sample_episodes(domain, 20):
        assert len({name.split("/")[0] for name in episode.classes}) == 1


def test_decoded_pixels_are_copied_and_keep_the_limit(monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (10, 11, 3), np.uint8)[..., ::-1]
    read = images.read_image(pixels)
    np.testing.assert_array_equal(read, images.read_image(Image.fromarray(pixels)))
    assert read.flags.c_contiguous and not np.shares_memory(read, pixels)
    monkeypatch.setattr(images, "MAX_PIXELS", 109)
    with pytest.raises(um.UserError, match="limit of 109 pixels"):
        images.read_image(pixels)
