"""Images as cameras and scanners save them, and folders that are not what they seem."""

import os
import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torch import nn
from torchvision import transforms

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import write_classes
from url_models.data.images import read_image
from url_models.data.preprocessing import PillowTransform

GREY = np.array([[10, 80, 150], [220, 115, 45]], np.uint8).repeat(16, 0).repeat(16, 1)
COLOUR = np.dstack([GREY, GREY // 2 + 60, GREY])
OPAQUE = GREY != 80
# What a camera stores, for each EXIF orientation, of an upright scene.
STORED_AS = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}
FORMS = {
    "grey": (GREY, GREY[..., None]),
    "deep": (GREY.astype(np.uint16) * 257, GREY[..., None]),
    "colour": (COLOUR, COLOUR),
    "grey-alpha": (np.dstack([GREY, 255 * OPAQUE.astype(np.uint8)]), np.where(OPAQUE, GREY, 255)[..., None]),
    "colour-alpha": (np.dstack([COLOUR, 255 * OPAQUE.astype(np.uint8)]), np.where(OPAQUE[..., None], COLOUR, 255)),
}
SAVED = [
    *(("jpg", form, {"quality": 100, "subsampling": 0}) for form in ("grey", "colour")),
    *(("webp", form, {"lossless": True}) for form in ("colour", "colour-alpha")),
    *(("png", form, {}) for form in FORMS),
    *(("tif", form, options) for form in FORMS for options in ({}, {"compression": "tiff_lzw"})),
]


def assert_pixels(path, expected, **options):
    found = read_image(path, **options)
    assert found.shape[:2] == expected.shape[:2] and np.abs(found.astype(int) - expected).max() <= 2


@pytest.mark.parametrize(("suffix", "form", "options"), SAVED, ids=str)
def test_every_orientation(tmp_path, suffix, form, options):
    pixels, expected = FORMS[form]
    for orientation, stored in STORED_AS.items():
        (exif := Image.Exif())[0x0112] = orientation
        Image.fromarray(stored(pixels)).save(path := tmp_path / f"a.{suffix}", exif=exif, **options)
        assert_pixels(path, expected)


def write_png(path, levels, depth, transparent=()):
    """Pillow writes few of PNG's depths."""
    rows = levels.reshape(len(levels), -1)
    bits = (rows[..., None] >> np.arange(depth)[::-1] & 1).reshape(len(rows), -1)
    chunks = {
        b"IHDR": struct.pack(">2I5B", *levels.shape[1::-1], depth, 2 * (levels.ndim == 3), 0, 0, 0),
        b"tRNS": np.array(transparent, ">u2").tobytes(),
        b"IDAT": zlib.compress(np.pad(np.packbits(bits, 1), ((0, 0), (1, 0))).tobytes()),
    }
    parts = [(name, data) for name, data in chunks.items() if data] + [(b"IEND", b"")]
    framed = [
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data)) for name, data in parts
    ]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize(
    ("pixels", "depth"),
    [*((GREY, depth) for depth in (1, 2, 4, 8, 16)), (COLOUR, 8), (COLOUR, 16)],
    ids=lambda value: str(np.ndim(value) or value),
)
def test_a_transparent_colour_at_every_depth(tmp_path, pixels, depth):
    white = 2**depth - 1
    levels = np.round(pixels / 255 * white).astype(int)
    key, plain = np.atleast_1d(levels[0, 16]), np.atleast_3d(levels)
    expected = np.where((plain == key).all(2, keepdims=True), 255, plain * 255 / white)
    assert_pixels(write_png(tmp_path / "a.png", levels, depth, key), expected)


@pytest.mark.parametrize("suffix", ["png", "gif"])
def test_a_transparent_palette_entry(tmp_path, suffix):
    Image.fromarray(GREY).convert("P").save(path := tmp_path / f"a.{suffix}", transparency=80)
    assert_pixels(path, FORMS["grey-alpha"][1])


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize(
    ("tail", "turned"),
    [
        (struct.pack("<HHII", 0x11A, 10, 1, 38) + bytes(4) + struct.pack("<ii", -1, 0), True),  # a resolution of -1/0
        (struct.pack("<HHI", 0x11A, 2, 3) + b"72\0\0" + bytes(4), True),  # as text
        (struct.pack("<HHII", 0x8769, 4, 1, 9999) + bytes(4), True),  # more tags, past the end
        (b"", True),
        (None, False),
    ],
)
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_odd_exif(tmp_path, suffix, tail, turned):
    tags = b"garbage!" if tail is None else b"II*\0" + struct.pack("<IHHHIHH", 8, 2, 0x112, 3, 1, 6, 0) + tail
    image = Image.fromarray(np.rot90(GREY) if turned else GREY)
    image.save(path := tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + tags, quality=100, lossless=True)
    assert_pixels(path, GREY[..., None])


def write_tiff(path, levels, depth, photometric):
    data = np.packbits((levels[..., None] >> np.arange(depth)[::-1] & 1).reshape(len(levels), -1), 1).tobytes()
    data = levels.astype("<u2").tobytes() if depth == 16 else data
    tags = {256: levels.shape[1], 257: len(levels), 258: depth, 262: photometric, 273: 86, 279: len(data)}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + directory + bytes(4) + data)
    return path


@pytest.mark.filterwarnings("error")
def test_depths_that_the_file_states(tmp_path):
    assert_pixels(write_tiff(tmp_path / "a.tif", GREY.astype(int) * 16, 12, 1), GREY[..., None])
    assert_pixels(write_tiff(tmp_path / "b.tif", 65535 - GREY.astype(int) * 257, 16, 0), GREY[..., None])
    (tmp_path / "a.pgm").write_bytes(b"P5 48 32 1023\n" + (4 * GREY.astype(int)).astype(">u2").tobytes())
    assert_pixels(tmp_path / "a.pgm", GREY[..., None])


def test_ten_bits_in_sixteen(tmp_path):
    grey, colour = (write_png(tmp_path / f"{pixels.ndim}.png", 4 * pixels.astype(int), 16) for pixels in (GREY, COLOUR))
    for path in (grey, colour):
        with pytest.warns(UserWarning, match="--bit-depth"):
            read_image(path)
    with warnings.catch_warnings(action="error"):
        assert_pixels(grey, GREY[..., None], bit_depth=10)
        assert read_image(grey, 16).max() == 3
    for path, depth, message in ((grey, 9, "more than 9 bits hold"), (colour, 10, "only the top 8")):
        with pytest.raises(um.UserError, match=message):
            read_image(path, depth)


def test_the_depth_reaches_every_command(work, command):
    for path in (work / "data").rglob("*.png"):
        levels = np.array(Image.open(path).convert("L"))
        for name, pixels in (("8", levels), ("10", np.round(levels / 255 * 1023).astype(np.uint16))):
            (copy := work / name / "alpha" / path.relative_to(work / "data")).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(copy)
    printed = {}
    for name in ("8", "10"):
        os.chdir(work / name)
        lines = [
            "prepare alpha --out store",
            "train --data alpha --backbone conv4 --image-size 12 --steps 1 --out run",
            "evaluate --backbone run --data alpha --episodes 2 --methods ncc",
            "retrieve --backbone run --data alpha",
            "fit alpha/val --backbone run --out model.pt",
        ]
        printed[name] = [command(*line.split(), "--bit-depth", 10).splitlines()[-1] for line in lines]
        command("predict", "model.pt", "alpha/val")
        printed[name] += [(work / name / file).read_bytes() for file in ("predictions.csv", "store/pixels.npy")]
    assert printed["8"][2:] == printed["10"][2:]


@pytest.mark.parametrize("tall", [False, True])
def test_a_thin_image_is_cut_only_where_that_changes_nothing(tall):
    pixels = np.random.default_rng(0).integers(256, size=(2, 3000, 3), dtype=np.uint8).swapaxes(0, int(tall))
    sides = []
    for resize in (transforms.Resize(16), transforms.Resize((16, 16))):
        steps = transforms.Compose([resize, transforms.CenterCrop(14), transforms.ToTensor()])
        found = PillowTransform(lambda image, steps=steps: sides.append(max(image.size)) or steps(image))([pixels])
        assert_close(found[0], steps(Image.fromarray(pixels)), 1e-3)
        assert sides[-1] == (64 if resize.size == 16 else 3000)


def test_pipes_and_tangled_links(tmp_path):
    root = write_classes(tmp_path / "data", {"x": 2, "y": 2})
    os.mkfifo(root / "x/pipe.png")
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    (last := tmp_path / "30").mkdir(), (root / "x/links").symlink_to(tmp_path / "0"), (root / "y/up").symlink_to(root)
    assert um.load_domain(root).starts.tolist() == [0, 2, 4]
    (last / "a.png").symlink_to(root / "x/00.png")
    with pytest.raises(um.UserError, match="more than 64 ways"):
        um.FewShotClassifier(nn.Flatten(), transform=transforms.ToTensor()).fit(root)


def test_a_bfloat16_tensor():
    assert np.array_equal(read_image(torch.ones(3, 2, 2).bfloat16()), np.full((2, 2, 3), 255))


@pytest.mark.needs("pillow_heif")
def test_a_phones_heic_is_read_upright():
    pixels = read_image(Path(__file__).with_name("on-its-side.heic"))  # red left of blue, tagged for a turn clockwise
    assert pixels.shape == (96, 64, 3)
    np.testing.assert_allclose(pixels[[10, 85], 32], [(200, 40, 40), (40, 40, 200)], atol=6)


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "png"), ("RGBA", "png"), ("P", "png"), ("RGB", "tiff")])
def test_a_colour_profile_is_applied(tmp_path, mode, suffix):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")  # its red is blue
    image = Image.new("RGB", (4, 4), (204, 102, 51)).convert(mode)
    for profile, expected in ((swapped, (51, 102, 204)), (srgb, (204, 102, 51)), (b"damaged", (204, 102, 51))):
        image.save(path := tmp_path / f"image.{suffix}", icc_profile=profile)
        np.testing.assert_allclose(read_image(path)[0, 0], expected, atol=1)
