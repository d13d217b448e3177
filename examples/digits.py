"""Train a small CNN on handwritten digits and log the run to TensorBoard."""

import argparse

import torch
from ignite.engine import Engine, Events
from ignite.handlers import TensorboardLogger, global_step_from_engine
from ignite.metrics import Accuracy, ConfusionMatrix
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from ignite_trackers import Image, MetricLoggingHandler, VisualizationHandler, add_time_handlers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--log-dir", default="runs/digits")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
train_set, val_set = random_split(TensorDataset(images, labels), [1437, 360])
train_loader, val_loader = DataLoader(train_set, batch_size=32, shuffle=True), DataLoader(val_set, batch_size=360)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)
)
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
    logits, y = engine.state.output
    wrong = logits.argmax(1) != y
    if wrong.any():
        caption = ", ".join(
            f"{true} read as {guess}" for true, guess in zip(y[wrong], logits.argmax(1)[wrong], strict=True)
        )
        return {
            "misclassified": Image(nn.functional.interpolate(engine.state.batch[0][wrong], scale_factor=6), caption)
        }


trainer, evaluator = Engine(train_step), Engine(val_step)
Accuracy().attach(evaluator, "accuracy")
ConfusionMatrix(10).attach(evaluator, "confusion")
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val_loader))

with TensorboardLogger(args.log_dir) as logger:
    add_time_handlers(trainer)
    logger.attach(trainer, MetricLoggingHandler("train", optimizer), Events.ITERATION_COMPLETED(every=10))
    step = global_step_from_engine(trainer, Events.ITERATION_COMPLETED)
    validation = MetricLoggingHandler("val", global_step_transform=step, class_names=digits.target_names)
    logger.attach(evaluator, validation, Events.COMPLETED)
    logger.attach(evaluator, VisualizationHandler("val", show_mistakes, step), Events.COMPLETED)
    trainer.run(train_loader, max_epochs=args.epochs)

print(f"Accuracy {evaluator.state.metrics['accuracy']:.3f}. To see the run: tensorboard --logdir {args.log_dir}")
