"""Our callbacks on tiny models, beside each framework's own TensorBoard logger at the same interval."""

import contextlib
import io
import logging
import statistics
import time
import warnings
from functools import partial

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import in_turn
from ignite_trackers import read_run
from ignite_trackers.integrations import huggingface
from ignite_trackers.integrations import lightning as our_lightning

EVERY, WARM_UP, STEPS = 50, 50, 100


def seconds_of_a_step(times):
    """From the processor time of all threads at each step's start."""
    return (times[WARM_UP + STEPS] - times[WARM_UP]) / STEPS


def with_trainer(is_ours, folder):
    tokens = torch.randint(64, (8 * (WARM_UP + STEPS + 1), 32))
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    options = {"num_train_epochs": 1, "logging_steps": EVERY, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, report_to="none" if is_ours else "tensorboard", **options
    )
    times = []
    clock = transformers.TrainerCallback()
    clock.on_step_begin = lambda *_, **__: times.append(time.process_time())
    callbacks = [clock, *([huggingface.TrackerCallback(folder, log_every_iters=EVERY)] if is_ours else [])]
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=samples, callbacks=callbacks).train()
    assert len(read_run(folder if is_ours else next(folder.glob("runs/*"))).keys()) > 2
    return seconds_of_a_step(times)


class Classifier(lightning.LightningModule):
    """The network of the digits example."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
        )

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def with_lightning(is_ours, folder):
    count = 32 * (WARM_UP + STEPS + 1)
    loader = DataLoader(TensorDataset(torch.rand(count, 1, 8, 8), torch.randint(10, (count,))), 32)
    times = []
    clock = LambdaCallback(on_train_batch_start=lambda *_: times.append(time.process_time()))
    callbacks = [clock, *([our_lightning.TrackerCallback(folder, log_every_iters=EVERY)] if is_ours else [])]
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    logger = False if is_ours else TensorBoardLogger(folder, name="", version="")
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, log_every_n_steps=EVERY, logger=logger, callbacks=callbacks, **quiet
    )
    trainer.fit(Classifier(), loader)
    assert len(read_run(folder).scalars("loss-train/loss" if is_ours else "train_loss")) >= STEPS // EVERY
    return seconds_of_a_step(times)


def main():
    print(f"\n{__doc__}")
    for name in ("lightning.pytorch", "ignite_trackers"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for name, train in {"Hugging Face's Trainer": with_trainer, "Lightning": with_lightning}.items():
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            seconds = in_turn({"ours": partial(train, True), "theirs": partial(train, False)}, 15)
        ratios = sorted(ours / theirs - 1 for ours, theirs in zip(seconds["ours"], seconds["theirs"], strict=True))
        low, middle, high = statistics.quantiles(ratios)
        step = statistics.median(seconds["theirs"])
        print(f"  {name:<24}{middle:+.1%} on {step * 1e3:.2f} ms; half of the rounds gave {low:+.1%} to {high:+.1%}")
