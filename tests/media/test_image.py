import sys
import types

import matplotlib.pyplot as plt
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch

from ignite_trackers import Figure, Image, TrackerLogger, TrackerWarning
from ignite_trackers.media.fonts import font_for
from ignite_trackers.media.heat_map import HeatMap
from tests.support.events import decode

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)


def shown(picture):
    return decode(picture.png.data)


@pytest.mark.parametrize(
    "data",
    [
        RGB,
        RGB.transpose(2, 0, 1),
        RGB[None],
        RGB / 255,
        torch.tensor(RGB).permute(2, 0, 1)[None] / 255,
        torch.tensor(RGB).long(),
        PIL.Image.fromarray(RGB),
        [PIL.Image.fromarray(RGB)],
        [torch.tensor(RGB)],
    ],
)
def test_every_form_gives_the_same_pixels(data):
    assert np.array_equal(shown(Image(data)), RGB)


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (torch.tensor([-0.5, 0.5, 1.5]), {}, [0, 128, 255]),
        (torch.tensor([0, 0.5, 1], dtype=torch.bfloat16), {}, [0, 128, 255]),
        (torch.tensor([torch.nan, torch.inf, -torch.inf]), {}, [0, 255, 0]),
        (torch.tensor([0, 2, 128, 255]), {}, [0, 2, 128, 255]),
        (torch.tensor([-3, 300]), {}, [0, 255]),
        (torch.tensor([True, False]), {}, [255, 0]),
        (torch.tensor([-1.0, 0, 1]), {"value_range": (-1, 1)}, [0, 128, 255]),
        (torch.tensor([0, 1], dtype=torch.uint8), {"value_range": (-1, 1)}, [128, 255]),
    ],
)
def test_pixels_are_clipped_and_never_wrapped(row, options, expected):
    assert shown(Image(row[None], **options)).tolist() == [expected]


@pytest.mark.parametrize(
    ("shape", "layout", "expected"),
    [
        ((4, 5, 6), None, (5, 6, 4)),
        ((3, 8, 3), None, (8, 3, 3)),
        ((3, 8, 3), "HWC", (3, 8, 3)),
        ((2, 5, 6), None, (5, 14)),
        ((3, 5, 6), "nhw", (5, 22)),
        ((9, 3, 5, 6), None, (12, 62, 3)),
    ],
)
def test_layouts(shape, layout, expected):
    assert shown(Image(torch.zeros(shape), layout=layout)).shape == expected


@pytest.mark.parametrize("shape", [(5,), (2, 5, 5, 5), (0, 3, 4, 4), (1, 1, 1, 3, 4, 4)])
def test_a_shape_that_is_no_picture_is_refused(shape):
    with pytest.raises(ValueError, match="can't read shape"):
        Image(torch.zeros(shape))


@pytest.mark.parametrize("data", [torch.ones(2, 2), np.ones((2, 2))])
def test_a_picture_is_copied_when_it_is_made(data):
    picture = Image(data)
    data *= 0
    assert shown(picture).min() == 255


def test_a_library_that_another_thread_is_still_importing(monkeypatch):
    Image(RGB)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "PIL.Image", types.ModuleType("half imported"))
        picture = Image(RGB)
    assert np.array_equal(shown(picture), RGB)


def test_a_figure_is_drawn_and_closed():
    figure = plt.figure(figsize=(2, 1), dpi=50, facecolor="red")
    assert shown(Figure(figure))[25, 50].tolist() == [255, 0, 0, 255]
    assert not plt.fignum_exists(figure.number)


def test_a_heat_map_puts_rows_down_and_columns_across():
    pixels = shown(HeatMap(np.array([[0, 9], [0, 0]]), ["a", "b"])).astype(int)
    rows, columns = np.nonzero(pixels[..., 2] - pixels[..., 0] > 100)
    assert rows.mean() < pixels.shape[0] / 2
    assert columns.mean() > pixels.shape[1] / 2
    assert not np.array_equal(pixels, shown(HeatMap(np.array([[0, 9], [0, 0]]), ["b", "a"])))


@pytest.mark.parametrize("count", [2, 1000])
def test_a_heat_map_of_any_size_with_nan_stays_small(count):
    assert max(shown(HeatMap(torch.full((count, count), torch.nan), ["n" * 99] * count)).shape) < 1500


@pytest.mark.parametrize("names", [("café", "cafè"), ("größe", "grüße"), ("кошка", "мышка")])
def test_names_beyond_ascii_are_letters_and_not_boxes(names):
    first, second = (shown(HeatMap(np.eye(2), [name, "a long name"])) for name in names)
    assert not np.array_equal(first, second)


def test_a_heat_map_titles_its_axes():
    picture = PIL.Image.fromarray(shown(HeatMap(np.eye(3), ["größe", "кошка", "café"]))).convert("L")
    font = font_for("größe", 22)
    for word, turned in (("predicted", picture), ("true", picture.rotate(90, expand=True))):
        top = 0 if word == "true" else turned.height - 26
        ink = PIL.ImageOps.invert(turned.crop((0, top, turned.width, top + 26)))
        assert ink.crop(ink.getbbox()).size == pytest.approx(font.getmask(word).size, abs=5)


DEEP = np.array([[0, 256, 32896, 65535]], np.uint16)


def deep_picture(mode):
    dtype = {"I;16B": ">u2", "I": "=i4", "F": "=f4", "I;16N": "=u2"}.get(mode, "<u2")
    return PIL.Image.frombytes(mode, (4, 1), (DEEP / 65535 if mode == "F" else DEEP).astype(dtype).tobytes())


@pytest.mark.parametrize("mode", ["I;16", "I;16L", "I;16B", "I;16N", "I", "F"])
def test_a_deep_picture_is_scaled_as_an_array_is(mode):
    picture = deep_picture(mode)
    assert shown(Image(picture)).tolist() == shown(Image(DEEP)).tolist() == [[0, 1, 128, 255]]
    assert shown(Image(picture, value_range=(0, 2 if mode == "F" else 131070))).tolist() == [[0, 0, 64, 128]]
    assert shown(Image([picture, PIL.Image.new("RGB", (4, 1))]))[0, :4, 0].tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize("pixels", [np.float32([[0, 200]]), np.int32([[0, 100_000]])])
def test_a_deep_picture_that_would_be_white_gets_a_warning(tmp_path, pixels):
    with pytest.warns(TrackerWarning, match="value_range"), TrackerLogger(tmp_path, ["jsonl"]) as logger:
        logger.log({"picture": PIL.Image.fromarray(pixels)}, 1)
