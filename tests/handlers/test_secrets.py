import subprocess
import sys

import pytest

from ignite_trackers import MemoryTracker, TrackerLogger, WandbTracker, read_run
from ignite_trackers.cli import main
from ignite_trackers.core.secrets import SecretMasker
from tests.support.wandb_runs import offline_runs

SECRET = "s3cr3tValue"


def logged(folder, config, **options):
    with TrackerLogger(folder, [memory := MemoryTracker()], config=config, **options):
        pass
    return memory.records[0].config


def files_with_the_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


NAMES = """api_key apiKey WANDB_API_KEY hub_token token HF_TOKEN push_to_hub_token use_auth_token password db_pass
PGPASSWORD aws_secret_access_key aws_access_key_id client_secret private_key Authorization x-api-key slack_webhook_url
"""


@pytest.mark.parametrize("name", NAMES.split())
def test_a_secret_name_is_masked_wherever_it_stands(tmp_path, name):
    config = {
        name: SECRET,
        "a": [{"b": {name: SECRET}}],
        "argv": [f"--{name}", SECRET, f"+x.{name}={SECRET}", "--lr", "1"],
    }
    config |= {"command": f"run --{name} {SECRET} --lr 1", "json": f'{{"{name}": "{SECRET}", "lr": 1}}'}
    assert logged(tmp_path, config) == {
        name: "***",
        "a": [{"b": {name: "***"}}],
        "argv": [f"--{name}", "***", f"+x.{name}=***", "--lr", "1"],
        "command": f"run --{name} *** --lr 1",
        "json": f'{{"{name}": ***, "lr": 1}}',
    }


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgresql://me:p@ss:word@db:5432/x", "postgresql://me:***@db:5432/x"),
        ("redis://:word@db", "redis://:***@db"),
        (f"https://{'a' * 40}@example.invalid/x.git", "https://***@example.invalid/x.git"),
        (
            "https://example.invalid/x?v=1&access_token=abc&sig=d%2B#top",
            "https://example.invalid/x?v=1&access_token=***&sig=***#top",
        ),
        ("Server=db;Password=word;Port=1", "Server=db;Password=***;Port=1"),
        ("postgres://me:a/b@db/x", "postgres://me:***@db/x"),
        ("X-API-Key: abc", "X-API-Key: ***"),
        (f"see hf_{'a' * 34}", "see ***"),
    ],
)
def test_secrets_inside_text(tmp_path, text, masked):
    assert logged(tmp_path, {"where": text}) == {"where": masked}


def test_generated_keys_under_less_usual_names(tmp_path):
    key = "a1B2c3D4e5F6g7H8i9J0k1L2"
    config = {
        "groq_key": key + "a",
        "token_hf": key + "b",
        "tokens": {"hf": key + "c"},
        "argv": ["--api_keys", "a", "b"],
    }
    expected = {"groq_key": "***", "token_hf": "***", "tokens": {"hf": "***"}, "argv": ["--api_keys", "***", "***"]}
    assert logged(tmp_path, config) == expected


def test_ordinary_settings_stay_and_nothing_is_said(tmp_path, caplog):
    config = {
        "max_tokens": 512,
        "max_new_tokens": "512",
        "pad_token": "PAD",
        "eos_token_id": 2,
        "my_token": "<x>",
        "tokenizer": "gpt2",
        "token_path": "a/b",
        "use_auth_token": True,
        "hub_token": None,
        "api_key": "",
        "key": "image",
        "sort_key": "len",
        "num_keys": 3,
        "key_dim": 64,
        "keys": ["a"],
        "flops_per_token": 6,
        "author": "A",
        "password_file": "p",
        "auth": {"user": "me"},
        "passes": 2,
        "pool_token": "cls",
        "pwd": "/home/me/project1",
        "cache_key": "0123456789abcdef0123456789",
        "argv": ["--max_token", "512"],
        "stop_tokens": ["a"],
        "url": "https://example.invalid:8080/a@b?x=1",
        "git": "ssh://git@example.invalid/x",
        "note": "a=b --lr 1",
    }
    assert logged(tmp_path, config) == config
    assert not caplog.text


def test_one_notice_names_the_keys_and_options_change_the_choice(tmp_path, caplog):
    config = {"api_key": "a", "db": {"password": 1234, "host": "h"}, "credentials": {"id": "i"}, "token": "t"}
    expected = {"api_key": "***", "db": {"password": "***", "host": "***"}, "credentials": {"id": "***"}, "token": "t"}
    assert logged(tmp_path, config, mask="db/host", unmask=["token"]) == expected
    (notice,) = caplog.messages
    assert "api_key, db/password, db/host, credentials/id." in notice
    assert logged(tmp_path, config, unmask="*") == config
    assert config["api_key"] == "a"


def test_a_flag_without_a_value_masks_nothing():
    arguments = ["--use_auth_token", "--lr", "1", "--max_tokens", "5"]
    assert SecretMasker().arguments(arguments) == arguments


SCRIPT = """
import sys
from ignite.engine import Engine
from ignite_trackers import setup_tracking
trainer = Engine(lambda engine, batch: batch)
trackers = ["tensorboard", "jsonl", "wandb", "console"]
with setup_tracking("run", trainer, trackers=trackers, config={"api_key": sys.argv[2]}) as logger:
    logger.writer.add_hparams({"password": sys.argv[2]}, {"x": 1})
    trainer.run([1])
"""


def test_no_destination_sees_the_command_lines_secret(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_X_DISABLE_META")  # W&B's own copy of the command.
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "train.py", "--hub_token", SECRET, f"--db=mysql://me:{SECRET}@db", "--lr", "1"]
    done = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert files_with_the_secret(tmp_path) == []
    assert SECRET not in done.stdout + done.stderr
    assert (
        read_run(tmp_path / "run").environment["command"].endswith("--hub_token '***' '--db=mysql://me:***@db' --lr 1")
    )
    assert "api_key, hub_token, " in done.stderr


def test_a_trackers_own_config_and_a_replay_are_masked(tmp_path):
    with TrackerLogger(tmp_path / "own", [WandbTracker(config={"api_key": SECRET})]) as logger:
        logger.log({"x": 1}, 1)
    with TrackerLogger(tmp_path / "old", ["jsonl"], config={"api_key": SECRET}, unmask="*") as logger:
        logger.log({"x": 1}, 1)
    assert main(["replay", str(tmp_path / "old"), "--to", "wandb", "--out", str(tmp_path / "out")]) == 0
    assert [offline_runs(tmp_path / name)[0].config for name in ("own", "out")] == [{"api_key": "***"}] * 2
