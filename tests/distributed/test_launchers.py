"""torchrun is covered by the example, and a hand-made group by the other tests here."""

import subprocess
import sys

from tests.support.processes import free_port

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
    command = [sys.executable, tmp_path / "train.py", str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stdout.count("mean 0.5")) == (0, 2), done.stderr
