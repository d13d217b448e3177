import math

import numpy as np
import pandas as pd
import pytest
import torch

from ignite_trackers import Curve, Image, Table
from ignite_trackers.media.overlays import class_colour
from tests.support.events import decode


@pytest.mark.parametrize(
    ("data", "columns"),
    [
        ([{"a": 1, "b": "x"}, {"a": 2.5}], None),
        ([(1, "x"), (torch.tensor(2.5), None)], ["a", "b"]),
        ({"a": np.array([1, 2.5]), "b": ["x", None]}, None),
        (pd.DataFrame({"a": [1, 2.5], "b": pd.array(["x", None], "string"), "c": 0}), ["a", "b"]),
        (pd.DataFrame({"a": [1, 2.5], "b": pd.array(["x", None], "string")}).set_index("a"), None),
    ],
)
def test_every_form_of_a_table_gives_the_same(data, columns):
    assert Table(data, columns).table == (["a", "b"], [[1, "x"], [2.5, None]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Table([[0] * 11] * 10_000), "at most 100,000 cells"),
        (lambda: Table([[1, 2], [3]]), "row 1 has 1 cells"),
        (lambda: Table(["ab"]), "each row"),
        (lambda: Table([[1, 2]], ["a", "a"]), "a name of its own"),
        (lambda: Curve([1, 2], [1]), "one length"),
        (lambda: Image(torch.zeros(4, 4), boxes=[[0, 0, 1]]), "left, top, right and bottom"),
        (lambda: Image(torch.zeros(4, 4), boxes=[[0, 0, 1, 1]], labels=[1, 2]), "1 boxes and 2 labels"),
        (lambda: Image(torch.zeros(2, 1, 4, 4), boxes=[[0, 0, 1, 1]]), "each of the 2 pictures"),
    ],
)
def test_wrong_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("labels", [None, [[1], []], [["café"], []], [torch.tensor([1]), torch.zeros(0)]])
def test_boxes_are_drawn_on_their_own_picture(labels):
    boxes = [torch.tensor([[40.0, 50, 10, 30]]), torch.zeros(0, 4)]
    pixels = decode(Image(torch.zeros(2, 3, 64, 64), boxes=boxes, labels=labels, class_names=["", "cat"]).data)
    assert tuple(pixels[45, 10]) == tuple(pixels[50, 20]) == class_colour(2 if labels and labels[0][0] == "café" else 1)
    assert pixels[10:29, :64].any() == (labels is not None)
    assert not pixels[:, 66:].any()


@pytest.mark.parametrize("y", [[1, 1, 1], [math.nan] * 3, [0, math.inf, 1], [-1.7e308, 0, 1.7e308]])
def test_any_curve_can_be_drawn(y):
    assert decode(Curve([0, 1, 2], y, y_label="größe").curve.draw().data).shape == (440, 640, 3)
