"""The names under which release 0.2.0 pickled a `LoopEngine`."""

from ignite_trackers.engine.loop_engine import LoopEngine
from ignite_trackers.engine.step_engine import _the_loops_body

__all__ = ["LoopEngine", "_the_loops_body"]
