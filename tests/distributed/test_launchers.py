"""torchrun is covered by the example, and a hand-made group by the other tests here."""

import pytest

from ignite_trackers import setup_tracking
from tests.support.engines import echo, our_warnings
from tests.support.processes import free_port
from tests.support.scripts import run_script

SCRIPT = """
import sys
import ignite.distributed as idist
from ignite.engine import Engine, Events
from ignite_trackers import DistributedReducer

def train(rank):
    engine, reducer = Engine(lambda engine, batch: batch), DistributedReducer(strict=True)
    reducer.attach(engine, Events.COMPLETED)
    engine.run([rank])
    sys.stdout.write(f"mean {reducer.result.losses['loss']}\\n")
    idist.barrier()

if __name__ == "__main__":
    options = {"master_addr": "127.0.0.1", "master_port": int(sys.argv[1]), "start_method": "fork"}
    with idist.Parallel("gloo", nproc_per_node=2, **options) as parallel:
        parallel.run(train)
"""


def test_ignites_parallel(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = run_script(tmp_path / "train.py", free_port())
    assert (done.returncode, done.stdout.count("mean 0.5")) == (0, 2), done.stderr


LAUNCHERS = [
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]


def train_without_a_group(folder, **options):
    trainer = echo()
    with our_warnings() as warned, setup_tracking(folder, trainer, trackers="jsonl", **options):
        trainer.run([1])
    return folder.exists(), " ".join(warned)


@pytest.mark.parametrize(("rank", "size"), LAUNCHERS)
def test_a_launcher_that_sets_no_rank_has_one_writer(tmp_path, monkeypatch, rank, size):
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    monkeypatch.setenv(size, "2")
    monkeypatch.setenv(rank, "0")
    writes, warned = train_without_a_group(tmp_path / "first")
    assert (writes, "cover this process alone" in warned) == (True, True)
    monkeypatch.setenv(rank, "1")
    writes, warned = train_without_a_group(tmp_path / "second")
    assert (writes, f'rank=int(os.environ["{rank}"])' in warned) == (False, rank != "HOROVOD_RANK")
    assert train_without_a_group(tmp_path / "own", rank=1) == (True, "")


def test_a_batch_script_is_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert train_without_a_group(tmp_path / "run") == (True, "")
