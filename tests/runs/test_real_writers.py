"""Logs that the trainers themselves have written."""

import argparse

import pytest
import torch

from ignite_trackers import read_runs
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.reader import RunReader


@pytest.mark.parametrize("counts_tokens", [False, True])  # Then every row has a train_runtime, as the summary does.
def test_hugging_face(tmp_path, counts_tokens):
    transformers = pytest.importorskip("transformers")
    if not transformers.is_torch_available():
        pytest.skip("today's transformers refuses such a torch")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, bos_token_id=0, eos_token_id=0)
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 16
    every = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 4}
    arguments = transformers.TrainingArguments(
        str(tmp_path), use_cpu=True, report_to=[], include_num_input_tokens_seen=counts_tokens, **every
    )
    trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, None, data, {"a": data, "b": data})
    trainer.train()
    trainer.save_state()
    (run,) = read_runs(tmp_path)
    for key, count in (("loss", 4), ("eval_a_loss", 2), ("eval_b_loss", 2)):
        assert run.scalars(key) == [(row["step"], row[key]) for row in trainer.state.log_history if key in row]
        assert len(run.scalars(key)) == count
    assert (run.status, run.has("train_loss"), run.config["max_steps"]) == ("finished", False, 4)


def test_lightning_is_followed_while_it_rewrites_its_header(tmp_path):
    logger = pytest.importorskip("lightning.pytorch.loggers").CSVLogger(tmp_path)
    logger.log_hyperparams({"lr": 0.1, "net": torch.nn.Linear(1, 1), "args": argparse.Namespace(depth=2)})
    logger.log_metrics({"train_loss": 2.0, "epoch": 0}, step=0)
    logger.save()
    reader = RunReader(logger.log_dir)
    assert RunData(reader.read()).scalars("train_loss") == [(0, 2)]
    logger.log_metrics({"acc": 0.5, "epoch": 0}, step=0)
    logger.log_metrics({"train_loss": 1.0, "epoch": 1}, step=1)
    logger.save()
    for run in (RunData(reader.read()), *read_runs(tmp_path)):
        assert (run.scalars("train_loss"), run.scalars("acc"), run.remarks) == ([(0, 2), (1, 1)], [(0, 0.5)], [])
        assert run.config == {"lr": 0.1, "net": "torch.nn.modules.linear.Linear", "args": {"depth": 2}}
