import copy
import os
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
NOTHING_LEFT = """
import threading, psutil
assert not [thread.name for thread in threading.enumerate() if "ignite_trackers" in thread.name]
assert not [child for child in psutil.Process().children(recursive=True) if "tensorboard" in str(child.cmdline())]
"""


@pytest.fixture(scope="module")
def kernel():
    """One for all, since importing takes longer than most notebooks. Each begins without any name of the one before."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(env={name: value for name, value in os.environ.items() if name != "MPLBACKEND"})
    yield manager
    run_sync(manager.shutdown_kernel)()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_with_each_cell_twice_and_shows_a_picture(path, tmp_path, kernel):
    notebook = nbformat.read(path, as_version=4)
    twice = [copy.deepcopy(cell) for cell in notebook.cells for _ in range(2) if cell.cell_type == "code"]
    afresh = nbformat.v4.new_code_cell(f"import os\nos.chdir({str(tmp_path)!r})\n%reset -f")
    notebook.cells = [afresh, *twice, nbformat.v4.new_code_cell(NOTHING_LEFT)]
    client = NotebookClient(notebook, kernel, timeout=150)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any("TrackerWarning" in output.get("text", "") for output in outputs)
