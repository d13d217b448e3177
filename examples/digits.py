"""Train a small CNN on handwritten digits and log the run. It also runs under torchrun."""

import argparse
import os
import shlex
import sys

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy, ConfusionMatrix
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

from ignite_trackers import Image, setup_tracking

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--log-dir", default="runs/digits")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--trackers", nargs="*", default=["tensorboard", "jsonl", "console"], help="also: wandb, none")
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target).long()
train_set, val_set = random_split(TensorDataset(images, labels), [1437, 360])
sampler = DistributedSampler(train_set, world, rank)
train_loader = DataLoader(train_set, batch_size=32, sampler=sampler)
val_loader = DataLoader(val_set, batch_size=360, sampler=range(rank, 360, world))

model = nn.Sequential(
    nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)
)
if world > 1:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=args.epochs * len(train_loader))


def train_step(engine, batch):
    x, y = batch
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    return {"loss_dict": {"cross_entropy": loss}}


@torch.no_grad()
def val_step(engine, batch):
    x, y = batch
    return model(x), y


def show_mistakes(engine, logger, step, tag):
    (x, y), guess = engine.state.batch, engine.state.output[0].argmax(1)
    if (wrong := guess != y).any():
        caption = f"{y[wrong].tolist()} read as {guess[wrong].tolist()}"
        return {"misclassified": Image(nn.functional.interpolate(x[wrong], scale_factor=6), caption)}


trainer, evaluator = Engine(train_step), Engine(val_step)
Accuracy().attach(evaluator, "accuracy")
ConfusionMatrix(10).attach(evaluator, "confusion")
trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(trainer.state.epoch))
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val_loader))

with setup_tracking(
    args.log_dir,
    trainer,
    optimizer,
    {"val": evaluator},
    log_every_iters=15,
    trackers=args.trackers,
    config=args,
    class_names=digits.target_names,
    visualizers={"val": show_mistakes},
):
    trainer.run(train_loader, max_epochs=args.epochs)

if rank == 0:
    # Through this interpreter, since its environment may not be active in the shell.
    print("To see the run:", shlex.join([sys.executable, "-m", "ignite_trackers", "show", args.log_dir]))
    print("For TensorBoard:", shlex.join([sys.executable, "-m", "tensorboard.main", "--logdir", args.log_dir]))
if world > 1:
    dist.destroy_process_group()
