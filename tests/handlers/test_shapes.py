"""Outputs, batches, configs and pixels are known by their shape, with real libraries as the examples."""

import dataclasses
import types
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader

from ignite_trackers import Image, MemoryTracker, TrackerLogger, read_run, setup_tracking
from tests.support.engines import echo, one_window, our_warnings, reduced

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Named(NamedTuple):
    logits: Any
    loss: Any


@dataclasses.dataclass
class Fields:
    logits: Any
    loss: Any


class Plain:
    def __init__(self, logits, loss):
        self.logits, self.loss = logits, loss


@pytest.mark.parametrize(
    "make",
    [
        Named,
        Fields,
        Plain,
        types.SimpleNamespace,
        lambda logits, loss: {"loss": loss, "metrics_dict": {}, "logits": logits},
        lambda logits, loss: [{"loss": loss + shift, "label": 7} for shift in (-1, 1)],
    ],
)
def test_the_loss_is_found(tmp_path, make):
    logged, warned = one_window(tmp_path, [make(logits=torch.ones(3), loss=torch.tensor(loss)) for loss in (1.0, 3.0)])
    assert ({key: value for key, value in logged.items() if key.startswith("loss")}, warned) == ({"loss-t/loss": 2}, [])


@pytest.mark.parametrize("output", [(1.0, torch.ones(2)), {"logits": torch.ones(2)}])
def test_a_trainer_without_a_loss_is_pointed_out_once(folder, output):
    trainer, evaluator = Engine(lambda engine, batch: output), echo()
    with our_warnings() as warned, setup_tracking(folder, trainer, torch.optim.SGD([torch.ones(1)]), evaluator, 2):
        trainer.run([0] * 6)
        evaluator.run([(1, 2)])
    assert ["No loss was found" in text and "output_transform=" in text for text in warned] == [True]


def test_monais_trainer(folder):
    engines = pytest.importorskip("monai.engines")
    model, losses = torch.nn.Linear(2, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader([{"image": torch.rand(2), "label": torch.ones(1)} for _ in range(5)], 4)

    def criterion(predicted, label):
        losses.append((predicted - label).square().mean())
        return losses[-1]

    trainer = engines.SupervisedTrainer("cpu", 1, loader, model, optimizer, criterion)
    with setup_tracking(folder, trainer, optimizer, trackers="jsonl"):
        trainer.run()
    run = read_run(folder)
    assert [key for key in run.keys() if key.startswith("loss")] == ["loss-train/loss"]  # noqa: SIM118
    assert run.scalars("loss-train/loss") == [(2, pytest.approx((4 * losses[0] + losses[1]).item() / 5))]


def mean_of_0_and_10(batches):
    engine = Engine(lambda engine, batch: 10.0 * (engine.state.iteration - 1))
    windows = reduced(engine, Events.COMPLETED)
    with our_warnings() as warned:
        engine.run(batches)
    return round(windows[0].losses["loss"], 2), warned


def test_graph_batches():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(x=torch.ones(3 + size, 2), y=torch.ones(1)) for size in range(9)]
    loader = geometric.loader.DataLoader(graphs, 8)
    assert mean_of_0_and_10(loader) == mean_of_0_and_10(list(loader)) == (1.11, [])


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: tuple(zip(*[(torch.ones(3, 5, 5), {"boxes": torch.ones(2, 4)}) for _ in samples], strict=True)),
        lambda samples: torch.ones(35, len(samples)),
        lambda samples: {"text": ["a"] * len(samples)},
        lambda samples: [{"image": torch.ones(3, 5, 5)} for _ in samples],
        lambda samples: Plain(torch.ones(len(samples), 2), None),
        lambda samples: torch.nn.utils.rnn.pack_sequence([torch.ones(3)] * len(samples)),
    ],
    ids=["detection", "time first", "text", "samples", "wrapper", "packed"],
)
def test_the_loader_settles_the_size(collate):
    assert mean_of_0_and_10(DataLoader(range(9), 8, collate_fn=collate)) == (1.11, [])


@pytest.mark.parametrize(
    "batches",
    [
        DataLoader(range(9), 8, collate_fn=lambda samples: torch.ones(30 * len(samples))),
        [(torch.ones(50), torch.ones(8)), (torch.ones(40), torch.ones(1))],
    ],
)
def test_a_size_in_doubt_is_said_once(batches):
    assert ["pass batch_size=" in text for text in mean_of_0_and_10(batches)[1]] == [True]


def stored_config(config):
    with our_warnings() as warned, TrackerLogger("unused", [memory := MemoryTracker()], config=config):
        pass
    return memory.records[0].config if memory.records else {}, warned


def test_configs_of_other_libraries():
    import pydantic

    class Optimizer(pydantic.BaseModel):
        lr: float = 0.1

    class Slotted:
        __slots__ = ("optimizer",)

        def __init__(self):
            self.optimizer = Optimizer()

    class Opaque:
        def __init__(self):
            self._settings = {"a": 1}

    values = {f"group_{group}": {f"key_{key}": key for key in range(12)} for group in range(7)}
    config = pytest.importorskip("mmengine").Config(values)
    assert (stored_config(config), stored_config({"all": config})) == ((values, []), ({"all": values}, []))
    assert (stored_config(Slotted()), stored_config(Optimizer())) == (
        ({"optimizer": {"lr": 0.1}}, []),
        ({"lr": 0.1}, []),
    )
    assert stored_config(Opaque()) == ({}, ["No settings were found in the config, a Opaque. Pass them as a dict."])


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy, PIL.Image.fromarray])
def test_16_bit_pixels_are_scaled(make):
    assert Image(make(np.array([[0, 32768, 65535]], np.uint16))).pixels()[..., 0].tolist() == [[0, 128, 255]]


def test_a_mask_is_pointed_out_and_can_be_laid_over_a_picture(tmp_path):
    mask = torch.tensor([[0, 1], [2, 255]])
    _, warned = one_window(tmp_path, [{"metrics_dict": {"mask": Image(mask), "wide": Image(mask * 100)}}])
    assert ["masks=" in warned[0], "value_range=" in warned[1]] == [True, True]
    pixels = Image(torch.zeros(2, 2), masks=mask).pixels().reshape(4, 3).tolist()
    assert (pixels[0], pixels[3], len(set(map(tuple, pixels)))) == ([0, 0, 0], [0, 0, 0], 3)


@pytest.mark.parametrize("reduce", [True, False])
def test_masked_values_are_skipped_and_a_metric_object_gets_advice(tmp_path, reduce):
    masked = np.ma.array([1.0, 2.0], mask=[True, False])
    metric = pytest.importorskip("torchmetrics").MeanMetric()
    values = {"a": masked[0], "b": masked[:1], "c": masked, "metric": metric}
    logged, warned = one_window(tmp_path, [{"metrics_dict": values}], reduce, class_names=["x", "y"], log_timings=False)
    assert logged == {"metrics-t/c/y": 2}
    assert ["log its compute()" in text for text in warned] == [True]


def test_a_nan_loss_beside_a_metrics_dict_is_logged_and_found(folder):
    trainer = echo()
    with our_warnings(), setup_tracking(folder, trainer, trackers="jsonl"):
        trainer.run([{"loss": loss, "metrics_dict": {"accuracy": 0.5}} for loss in (1.0, np.nan)])
    run = read_run(folder)
    assert run.scalars("loss-train/loss") == [(2, pytest.approx(np.nan, nan_ok=True))]
    assert run.scalars("metrics-train/accuracy") == [(2, 0.5)]
    assert [(finding["kind"], finding["step"]) for finding in run.findings] == [("nonfinite", 2)]
