import copy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
NOTHING_LEFT = """
import threading, psutil
assert not [thread.name for thread in threading.enumerate() if "ignite_trackers" in thread.name]
assert not [child for child in psutil.Process().children(recursive=True) if "tensorboard" in str(child.cmdline())]
"""


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_with_each_cell_twice_and_shows_a_picture(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, as_version=4)
    twice = [copy.deepcopy(cell) for cell in notebook.cells for _ in range(2) if cell.cell_type == "code"]
    notebook.cells = [*twice, nbformat.v4.new_code_cell(NOTHING_LEFT)]
    NotebookClient(notebook, timeout=150, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any("TrackerWarning" in output.get("text", "") for output in outputs)
