"""Real training under learning rates that rise and fall, healthy and with a planted fault.

For the whole trial: python -m tests.monitors.schedules
"""

import logging
import random
import tempfile
from collections import Counter
from pathlib import Path

import torch
from ignite.engine import Engine
from torch import nn
from torch.optim import lr_scheduler

from ignite_trackers import TrackerLogger, read_run, setup_tracking
from tests.monitors.trials import digits_data
from tests.support.engines import our_warnings

LENGTH = 3000
FAULT_AT = 1730
SCHEDULES = {
    "warm restarts": lambda optimizer, rate: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 1000),
    "longer and longer": lambda optimizer, rate: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 200, 2),
    "triangles": lambda optimizer, rate: lr_scheduler.CyclicLR(optimizer, rate / 50, rate, 500, cycle_momentum=False),
    "one cycle": lambda optimizer, rate: lr_scheduler.OneCycleLR(optimizer, rate, LENGTH + 1, cycle_momentum=False),
    "constant": lambda optimizer, rate: lr_scheduler.ConstantLR(optimizer, 1),
}


def train(schedule, seed, fault=None):
    """Gives each iteration's loss and rate. Weight decay and noise make the loss follow the rate, as in large runs."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    inputs, labels = digits_data().tensors
    model = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    if rng.random() < 0.5:
        optimizer = torch.optim.SGD(model.parameters(), rng.choice([0.2, 0.5]), momentum=0.9, weight_decay=2e-3)
    else:
        optimizer = torch.optim.Adam(model.parameters(), rng.choice([0.02, 0.05]), weight_decay=1e-3)
    scheduler = SCHEDULES[schedule](optimizer, optimizer.defaults["lr"])
    points = []
    for iteration in range(1, LENGTH + 1):
        chosen = torch.randint(len(labels), (64,))
        is_faulty = iteration >= FAULT_AT
        targets = labels[torch.randint(len(labels), (64,)) if is_faulty and fault == "wrong labels" else chosen]
        if is_faulty and fault == "a rate 30 times too high":
            optimizer.param_groups[0]["lr"] = 30 * optimizer.defaults["lr"]
        loss = nn.functional.cross_entropy(model(inputs[chosen] + 0.1 * torch.randn(64, 64)), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        points.append((loss.item(), optimizer.param_groups[0]["lr"]))
        scheduler.step()
    return points


def findings_of(points, folder, knows_rate=True):
    """The kinds that a monitor gives while training, and those in a curve that was logged by hand."""
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1)
    optimizer.param_groups[0]["params"][0].grad = torch.ones(1)

    def step(engine, point):
        optimizer.param_groups[0]["lr"] = point[1] if knows_rate else 1
        optimizer.step()
        return point[0]

    trainer = Engine(step)
    with our_warnings(), setup_tracking(folder / "watched", trainer, optimizer, trackers="jsonl"):
        trainer.run(points)
    with TrackerLogger(folder / "logged", "jsonl") as logger:
        for iteration, (loss, rate) in enumerate(points, 1):
            logger.log({"train/loss": loss, "train/learning_rate": rate if knows_rate else 1}, iteration)
    watched = [finding.kind for finding in read_run(folder / "watched").stored_findings]
    logged = [finding["kind"] for finding in read_run(folder / "logged").findings]
    return [[kind for kind in kinds if kind in ("spike", "diverged")] for kinds in (watched, logged)]


def main():
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    for fault, seeds in [(None, 8), ("wrong labels", 3), ("a rate 30 times too high", 3)]:
        for schedule in SCHEDULES:
            outcomes = Counter()
            for seed in range(seeds):
                with tempfile.TemporaryDirectory() as folder:
                    points = train(schedule, seed, fault)
                    outcomes[str(findings_of(points, Path(folder, "known")))] += 1
                    outcomes["with the rate withheld"] += any(findings_of(points, Path(folder, "unknown"), False))
            print(f"{schedule}, {fault or 'healthy'}: {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    main()
