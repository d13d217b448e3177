"""The silent bugs of a training loop."""

from typing import Any

import torch
from ignite.engine import Engine

from ignite_trackers.engine.attachment import Attachment
from ignite_trackers.engine.context import context_of, new_attachment
from ignite_trackers.engine.optimizers import as_optimizers
from ignite_trackers.monitors.base import SingleMonitor
from ignite_trackers.monitors.checks.base import Check
from ignite_trackers.monitors.checks.logits import LogitsCheck
from ignite_trackers.monitors.checks.model_table import ModelTable
from ignite_trackers.monitors.checks.modes import EvaluationModeCheck, TrainingModeCheck
from ignite_trackers.monitors.checks.order import OrderCheck
from ignite_trackers.monitors.checks.replicas import ReplicaCheck
from ignite_trackers.monitors.checks.slow_handlers import SlowHandlerCheck
from ignite_trackers.monitors.checks.stale_gradients import StaleGradientCheck
from ignite_trackers.monitors.checks.updates import RateCheck, StepCheck


class SetupMonitor(SingleMonitor):
    """Finds bugs that no curve gives away, such as a missing `zero_grad` or a model that is left in `eval` mode.

    It checks what it is given enough for, and `run.checked` says what that was. It writes no keys, and changes
    nothing. With a model it also stores a table of what is trained, as `run.model`.

    | kind | needs |
    |---|---|
    | `no_update`, `stale_gradients` | the optimizer |
    | `wrong_mode` | the model |
    | `double_softmax`, `same_data`, `replicas_differ` | either |
    | `same_order`, `slow_handler` | neither |

    Args:
        optimizer: an optimizer or a dict of them.

    Example:
        >>> monitor = SetupMonitor(model, optimizer)
        >>> handle = monitor.attach(trainer)
        >>> state = trainer.run(loader)
        >>> monitor.findings
        []
    """

    def __init__(self, model: torch.nn.Module | None = None, optimizer: Any = None) -> None:
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = model
        self.optimizers = as_optimizers(optimizer)
        self._checks: list[Check] = []

    def on_attach(self, engine: Engine, attachment: Attachment) -> None:
        has_model = self.model is not None
        has_optimizer = bool(self.optimizers)
        has_either = has_model or has_optimizer
        checks: list[tuple[type[Check], bool, set[str]]] = [
            (StepCheck, has_optimizer, {"no_update"}),
            (RateCheck, has_optimizer, {"no_update"}),
            (StaleGradientCheck, has_optimizer, {"stale_gradients"}),
            (EvaluationModeCheck, has_model, {"wrong_mode"}),
            (TrainingModeCheck, has_model, {"wrong_mode"}),
            (LogitsCheck, has_either, {"double_softmax"}),
            (OrderCheck, True, {"same_order"}),
            (ReplicaCheck, has_either, {"same_data", "replicas_differ"}),
            (SlowHandlerCheck, True, {"slow_handler"}),
            (ModelTable, has_model, {"the table"}),
        ]
        ignored = set(context_of(engine).ignored_findings)
        self._checks = [kind(self.model, self.optimizers) for kind, can, finds in checks if can and finds - ignored]
        for check in self._checks:
            check.findings = self.findings
            attachment.on_remove(check.attach(engine).remove)

    def on_evaluator(self, trainer: Engine, tag: str, evaluator: Engine) -> Attachment:
        """Without `setup_tracking`, call this for each evaluator to have its mode checked."""
        together = new_attachment(evaluator)
        for check in self._checks:
            if (watching := check.on_evaluator(trainer, tag, evaluator)) is not None:
                together.on_remove(watching.remove)
        return together
