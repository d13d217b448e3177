"""A small character model in a plain loop, with gradient accumulation and a loss that is weighted by tokens.

    python examples/language_model.py
    torchrun --nproc-per-node 2 examples/language_model.py

Start it again and it resumes from its last checkpoint. It learns to add, from sums that it makes up itself.
"""

import argparse
import contextlib
import math
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Events
from ignite.handlers import Checkpoint, DiskSaver
from torch import nn
from torch.utils.data import DataLoader

from ignite_trackers import LoopEngine, ThroughputMonitor, record_loss, record_metric, setup_tracking

ALPHABET = " 0123456789+=."
PADDING = 0
ACCUMULATION = 2
WINDOW = 8  # In batches, so four optimizer steps.


class CharacterModel(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(ALPHABET), width)
        self.recurrence = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The mean loss of the next character. It is logged from here, in training and in validation alike."""
        logits = self.head(self.recurrence(self.embedding(tokens[:, :-1]))[0]).transpose(1, 2)
        targets = tokens[:, 1:]
        loss = nn.functional.cross_entropy(logits, targets, ignore_index=PADDING)
        record_loss("ce", loss, weight=count_tokens(tokens))
        return loss


def count_tokens(tokens: torch.Tensor) -> torch.Tensor:
    return (tokens[:, 1:] != PADDING).sum()


def make_loader(size: int, seed: int, rank: int, ranks: int) -> DataLoader:
    """This rank's share of `size` sums of different lengths, such as "7+215=222."."""
    rng = random.Random(seed)
    pairs = [[rng.randrange(10 ** rng.randint(1, 3)) for _ in range(2)] for _ in range(size)]
    texts = [torch.tensor([ALPHABET.index(letter) for letter in f"{a}+{b}={a + b}."]) for a, b in pairs]
    return DataLoader(texts[rank::ranks], 16, collate_fn=lambda batch: nn.utils.rnn.pad_sequence(batch, True))


def train(out: Path, epochs: int, size: int) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    model = CharacterModel()
    shared = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    train_loader = make_loader(size, 0, rank, ranks)
    val_loader = make_loader(size // 8 + 1, 1, rank, ranks)
    trainer, evaluator = LoopEngine(), LoopEngine()

    logger = setup_tracking(
        out,
        trainer,
        optimizer,
        {"val": evaluator},
        WINDOW,
        config={"epochs": epochs, "size": size, "accumulation": ACCUMULATION},
        model=model,
        monitors=[ThroughputMonitor(tokens=count_tokens)],
        derived={"perplexity": lambda means: math.exp(means.losses["ce"])},
        global_step_transform=lambda engine, _: math.ceil(engine.state.iteration / ACCUMULATION),
    )
    to_save = {"trainer": trainer, "model": model, "optimizer": optimizer, "logger": logger}
    if (out / "last.pt").exists():
        Checkpoint.load_objects(to_save, out / "last.pt")
    checkpoint = Checkpoint(to_save, DiskSaver(out, require_empty=False), filename_pattern="last.pt")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, checkpoint)

    with logger:
        for _ in trainer.epochs(epochs):
            for tokens in trainer.batches(train_loader):
                takes_step = trainer.state.iteration % ACCUMULATION == 0
                with contextlib.nullcontext() if takes_step or ranks == 1 else shared.no_sync():
                    (shared(tokens) / ACCUMULATION).backward()
                if takes_step:
                    record_metric("grad_norm", nn.utils.clip_grad_norm_(model.parameters(), 1.0))
                    optimizer.step()
                    optimizer.zero_grad()
            with torch.no_grad():
                for tokens in evaluator.batches(val_loader):
                    model(tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/language_model"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--size", type=int, default=2048, help="the number of sums; a multiple of 32 for each rank")
    args = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(args.out, args.epochs, args.size)
    if dist.is_initialized():
        dist.destroy_process_group()
