"""An image is read as a viewer shows it. Where that loses the picture, a warning names the flag that keeps it."""

import io
import struct
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import QUICK_EVALUATION, encode, random_images, run_tst, training
from PIL import Image

import tst_utils
from tst_utils.data import pixels
from tst_utils.data.pixels import BLANK, CLIPPED, DARK, PAGES, DamagedImage, open_image
from tst_utils.data.preprocessing import Geometry

RAMP = np.tile(np.linspace(0, 1, 32), (32, 1))
GREY = (255 * RAMP).round().astype(np.uint8)
TWELVE_BITS = encode((4095 * RAMP).round().astype(np.uint16))
WHITE_ON_CLEAR = encode(np.dstack([np.full_like(GREY, 255)] * 3 + [GREY]))
FLOAT_TO_255 = encode((255 * RAMP).astype(np.float32), "TIFF")


def saved(values, kind, **options):
    file = io.BytesIO()
    Image.fromarray(values).save(file, kind, **options)
    return file.getvalue()


def zero_is_white(values):
    photometric = struct.pack("<HHI", 262, 3, 1)
    return encode(values, "TIFF").replace(photometric + b"\x01", photometric + b"\x00")


def read(content, **flags):
    image, remarks = open_image(content, Geometry((32, 32), **flags))
    return np.asarray(image).astype(int), remarks


RAMPS = {
    "zero is white, 16 bits": (zero_is_white((65535 * (1 - RAMP)).round().astype(np.uint16)), {}, []),
    "zero is white, 8 bits": (zero_is_white(255 - GREY), {}, []),
    "twelve bits": (TWELVE_BITS, {"value_range": (0, 4095)}, []),
    "floats to 255": (FLOAT_TO_255, {"value_range": (0, 255)}, []),
    "negative values": (encode((2000 * RAMP - 1000).astype(np.int32), "TIFF"), {"value_range": (-1000, 1000)}, []),
    "white on clear": (WHITE_ON_CLEAR, {"background": "black"}, []),
    "pages": (saved(GREY, "TIFF", save_all=True, append_images=[Image.fromarray(GREY.T)]), {}, [PAGES]),
    "no end marker": (saved(GREY, "JPEG", quality=100)[:-2], {}, []),
    "a text's checksum": (encode(GREY)[:33] + b"\0\0\0\3tEXta\0b\0\0\0\0" + encode(GREY)[33:], {}, []),
}


@pytest.mark.parametrize("form", RAMPS)
def test_each_form_shows_the_ramp(form):
    content, flags, expected = RAMPS[form]
    found, remarks = read(content, **flags)
    assert np.abs(found - GREY[..., None]).max() <= 1
    assert remarks == expected


def test_a_picture_that_would_be_lost_is_remarked_on():
    assert read(TWELVE_BITS)[1] == [DARK]
    assert read(WHITE_ON_CLEAR)[1] == [BLANK]
    assert read(TWELVE_BITS, value_range=(0, 1023))[1] == [CLIPPED]
    with pytest.raises(DamagedImage, match="--value-range"):
        read(FLOAT_TO_255)


@pytest.mark.parametrize("kind", ["JPEG", "progressive", "PNG"])
def test_a_cut_file_is_an_error_unless_every_pixel_is_there(kind):
    values = random_images(1)[0]
    content = saved(values, "JPEG", progressive=True) if kind == "progressive" else saved(values, kind)
    whole, opened = read(content)[0], []
    for length in range(1, len(content)):
        try:
            opened.append(np.array_equal(read(content[:length])[0], whole))
        except DamagedImage:
            continue
    assert all(opened)
    assert 0 < len(opened) < 30


def exif(*entries):
    packed = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + packed + bytes(4)


TURNED = (0x0112, 3, 1, 6)
ODD_EXIF = {
    "text for a resolution": (exif(TURNED, (0x011A, 2, 3, 0x3237)), 1),
    "a GPS block past the end": (exif(TURNED, (0x8825, 4, 1, 99_999)), 1),
    "an unknown type": (exif(TURNED, (0x0131, 99, 1, 0)), 1),
    "no such orientation": (exif((0x0112, 3, 1, 0)), 0),
    "noise": (b"Exif\0\0" + bytes(range(40)), 0),
}


@pytest.mark.parametrize("form", ODD_EXIF)
def test_odd_exif_data_does_no_harm(form):
    data, turns = ODD_EXIF[form]
    stored = read(saved(GREY, "JPEG"))[0]
    assert np.array_equal(read(saved(GREY, "JPEG", exif=data))[0], np.rot90(stored, -turns))


def test_heic_is_read_by_its_decoder_and_named_without_one(monkeypatch):
    photo = b"\0\0\0\x18ftypheic" + encode(GREY)

    def register():
        opener = (lambda file, _: Image.open(io.BytesIO(file.read()[12:]))), (lambda start: start[4:8] == b"ftyp")
        monkeypatch.setitem(Image.OPEN, "HEIF", opener)

    monkeypatch.setattr(pixels, "_readable_formats", pixels._readable_formats.__wrapped__)
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    for name in pixels.HEIF_DECODERS:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(DamagedImage, match="pip install pillow-heif"):
        read(photo)
    monkeypatch.setitem(sys.modules, "pillow_heif", SimpleNamespace(register_heif_opener=register))
    assert np.array_equal(read(photo)[0][..., 0], GREY)


@pytest.fixture
def scans(tmp_path):
    for number, values in enumerate(random_images(60)[..., 0]):
        (folder := tmp_path / "scans" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(encode(values.astype(np.uint16) * 16))
    return tmp_path / "scans"


def test_a_remark_is_said_once_for_the_set_and_reaches_the_report(scans, tmp_path):
    assert run_tst(*training(scans, tmp_path / "run")).stderr.count("--value-range") == 1
    assert run_tst("evaluate", tmp_path / "run", *QUICK_EVALUATION).stderr.count("60 of the images") == 1
    assert "--value-range" in (tmp_path / "run/report.html").read_text()


def test_serving_reads_with_the_range_and_background_of_calibration(scans, tmp_path):
    flags = ("--value-range", 0, 4095, "--background", "black")
    assert "--value-range" not in run_tst(*training(scans, tmp_path / "run"), *flags).stderr
    run_tst("export", tmp_path / "run", "--head", "temperature", "--out", tmp_path / "model")
    model = tst_utils.load(tmp_path / "model")
    for content in (TWELVE_BITS, WHITE_ON_CLEAR):
        np.testing.assert_allclose(model.preprocess(content), model.preprocess(encode(GREY)), atol=0.03)
