"""A small transformer's step on a GPU, logged at every iteration."""

from functools import partial

import torch
from ignite.engine import Engine
from torch import nn

from benchmarks.harness import medians, seconds_of
from benchmarks.scalars import our_handler, stock_handler
from ignite_trackers import TensorboardLogger, setup_tracking
from tests.support.events import EventFiles

ITERATIONS = 100


def cost(step, attach, folder):
    engine = Engine(step)
    logger = attach(folder, engine)
    torch.cuda.synchronize()
    seconds = seconds_of(lambda: (engine.run(range(ITERATIONS)), logger and logger.close(), torch.cuda.synchronize()))
    run = EventFiles(folder)
    assert logger is None or len(run.steps("loss-train/mse" if run.keys("loss-") else "train/mse")) == ITERATIONS
    return seconds / ITERATIONS


def main():
    if not torch.cuda.is_available():
        print(f"\n{__doc__} Skipped: there is no GPU.")
        return
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6).cuda()
    optimizer, tokens = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(64, 512, 512, device="cuda")

    def step(engine, batch):
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.mse_loss(model(tokens), tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return {"loss_dict": {"mse": loss}}

    attachers = {
        "no logging": lambda folder, engine: None,
        "our TensorboardLogger": partial(our_handler, TensorboardLogger),
        "setup_tracking": partial(setup_tracking, log_every_iters=1, trackers=["tensorboard", "jsonl"]),
        "OutputHandler": partial(stock_handler, "torch"),
    }
    seconds = medians({name: partial(cost, step, attach) for name, attach in attachers.items()}, 3)
    print(f"\n{__doc__} {torch.cuda.get_device_name()}")
    for name, figure in seconds.items():
        print(f"  {name:<24}{figure * 1e3:8.2f} ms{figure / seconds['no logging'] - 1:+8.1%}")
