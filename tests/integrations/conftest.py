import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

collect_ignore_glob = ["test_*"] if torch.__version__ < "2.5" else []  # Today's transformers refuses such a torch.


@pytest.fixture(autouse=True)
def fresh_state():
    """Accelerate keeps its state for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
