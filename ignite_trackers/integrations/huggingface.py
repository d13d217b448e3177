"""A callback for the `Trainer` of Hugging Face's transformers.

A callback is told neither the loss, nor the batch, nor of an error, nor when an evaluation begins. So this one wraps
the public methods of its `Trainer` that know those. The wrappers pass every argument, result and error on unchanged.
"""

import contextlib
import functools
import inspect
import math
import os
import re
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from ignite_trackers.core.errors import announce
from ignite_trackers.core.keys import under
from ignite_trackers.core.libraries import require_extra
from ignite_trackers.engine.recording import record_loss
from ignite_trackers.handlers.loggers.logger import TrackerLogger
from ignite_trackers.integrations.driver import Driver, is_one_number

require_extra("transformers", "huggingface")
import transformers  # noqa: E402

_STATE = "ignite_trackers"  # Not the class's name, under which a resume may replace this object by a new one.
_SIGTERMS_EXIT_CODE = 143
# What the Trainer adds to any row, and to an evaluation's scores. The run has that in a better form.
_ADDED_TO_ROWS = ("epoch", "num_input_tokens_seen", "train_runtime", "train_tokens_per_second")
_ADDED_TO_SCORES = re.compile(
    r"epoch|num_input_tokens_seen|runtime|(samples|steps|tokens)_per_second|(model_preparation|jit_compilation)_time"
)


class TrackerCallback(transformers.TrainerCallback):
    """Gives a `Trainer`'s run all that `setup_tracking` gives Ignite's, on its count of optimizer steps.

    Args:
        output_path: the run's folder.
        options: keyword options of `setup_tracking`. The default `trackers` have no console.
    """

    def __init__(self, output_path: str | os.PathLike[str], **options: Any) -> None:
        self._driver = Driver(output_path, options)
        self._sees_train = self._was_preempted = False
        self._has_losses = True
        self._shares: list[Any] = []  # Of the step's loss.
        self._prefix = "eval"  # That of the latest evaluation's metrics.
        # By prefix: NaN if one of the evaluation's batches had no finite loss, which the Trainer would leave out.
        self._nan: dict[str, Any] = {}
        self._logged: dict[str, Any] = {}  # The last values that `on_log` has taken.
        self._has_said = False

    @property
    def logger(self) -> TrackerLogger | None:
        """From the start of training on. It closes when that ends."""
        return self._driver.logger

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._sees_train = self._wrap(_calling_trainer(), "train", self._around_train)
        self._wrap(_calling_trainer(), "evaluation_loop", self._around_evaluation)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        self._wrap(trainer, "training_step", self._around_step)
        self._wrap(trainer, "evaluation_loop", self._around_evaluation)
        self._wrap(trainer, "prediction_step", self._around_prediction)
        for callback in trainer.callback_handler.callbacks if trainer else ():
            self._wrap(getattr(callback, "jit_manager", None), "execute_jit_checkpoint", self._around_preemption)
        sets = getattr(trainer, "eval_dataset", None)
        tags = [f"val_{name}" for name in sets] if isinstance(sets, dict) else ["val"]
        model = kwargs["model"]
        config = args.to_dict()
        if hasattr(getattr(model, "config", None), "to_dict"):
            config["model"] = model.config.to_dict()
        self._was_preempted = False
        self._shares = []
        self._nan = {}
        self._driver.set_up(model, kwargs["optimizer"], tags, config)
        length = None
        with contextlib.suppress(TypeError):  # A stream has no length.
            length = math.ceil(len(kwargs["train_dataloader"]) / args.gradient_accumulation_steps)
        lengths = {
            "epoch_length": length,
            "max_epochs": length and state.num_train_epochs,
            "max_iters": state.max_steps,
        }
        saved = state.stateful_callbacks.pop(_STATE, None)
        self._driver.begin(state.global_step, state.global_step // length if length else 0, lengths, saved)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.trainer.begin_epoch()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._driver.is_in_step:
            self._driver.begin_batch(None)
        self._has_losses = bool(self._shares) and all(map(is_one_number, self._shares))
        if self._has_losses:
            # The Trainer has weighted the shares, also over the ranks. So each step and rank counts once, as there.
            record_loss("loss", sum(self._shares), weight=1)
        self._shares = []
        self._driver.end_step()
        self._before_a_save(state, control.should_save)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.trainer.end_epoch()
        self._before_a_save(state, control.should_save)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        self._logged = {}
        if _prefix_of(logs):  # An evaluation, which `on_evaluate` takes, or the summary of training.
            return
        own = self._logged = {key: value for key, value in logs.items() if key not in _ADDED_TO_ROWS}
        if self.logger is not None and self._driver.is_running and "loss" in own:  # The Trainer's own row.
            own.pop("learning_rate", None)
            if "grad_norm" in own:
                self.logger.log({"grad-train/norm_before_clipping": own.pop("grad_norm")}, state.global_step)
            if self._has_losses:
                del own["loss"]
            elif not self._has_said:
                self._has_said = True
                announce("The Trainer's training_step gives no single loss, so the loss that it logs is used.")
        self._driver.log("val", under("eval_", own), state.global_step)
        self._driver.log("train", {key: own[key] for key in own if not key.startswith("eval_")}, state.global_step)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        metrics = {key: value for key, value in kwargs["metrics"].items() if self._logged.get(key) is not value}
        prefix = _prefix_of(metrics) or self._prefix  # Another callback may have run a prediction since.
        scores = {key.removeprefix(f"{prefix}_"): value for key, value in metrics.items()}
        scores = {name: value for name, value in scores.items() if not _ADDED_TO_SCORES.fullmatch(name)}
        evaluator = self._evaluator(prefix)
        if evaluator is None or prefix not in self._nan:
            self._driver.log(_tag(prefix), scores, state.global_step)
            return
        nan = self._nan.pop(prefix)
        if "loss" in scores:
            record_loss("loss", scores.pop("loss") + nan, weight=1)
        evaluator.state.metrics = scores
        self._driver.end_evaluation(_tag(prefix))
        self._before_a_save(state, control.should_save or args.save_strategy == "best")

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        self.on_evaluate(args, state, control, metrics=metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.trainer.end_run()
        state.stateful_callbacks.pop(_STATE, None)
        self._driver.close(SystemExit(_SIGTERMS_EXIT_CODE) if self._was_preempted else None)

    def _before_a_save(self, state: Any, may_save: bool) -> None:
        """No hook comes right before it. The Trainer stores whatever is among its callbacks' states."""
        if may_save:
            state.stateful_callbacks[_STATE] = self._driver.state()
            self._driver.trainer.skip_wait()

    def _evaluator(self, prefix: str) -> Any:
        return self._driver.evaluators.get(_tag(prefix)) if self._driver.is_running else None

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> bool:
        """Gives whether the method is wrapped now."""
        method: Any = getattr(owner, name, None)
        if method is not None and self not in getattr(method, "wrapped_for", ()):
            names = list(inspect.signature(method).parameters)
            wrapper: Any = functools.wraps(method)(functools.partial(self._call, around, method, names))
            wrapper.wrapped_for = [*getattr(method, "wrapped_for", ()), self]
            setattr(owner, name, wrapper)
        return method is not None

    def _call(
        self, around: Callable[..., Any], method: Callable[..., Any], names: list[str], /, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        try:
            return around(functools.partial(method, *args, **kwargs), arguments)
        except BaseException as error:
            # The Trainer may try again with a smaller batch. So the run ends here only if `train` can't tell.
            if around == (self._around_train if self._sees_train else self._around_step):
                self._driver.close(error)
            raise

    def _around_train(self, call: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
        return call()

    def _around_step(self, call: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
        if not self._driver.is_running:
            return call()
        self._driver.begin_batch(arguments.get("inputs"))
        share = call()
        self._shares.append(share)
        return share

    def _around_evaluation(self, call: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
        self._prefix = arguments.get("metric_key_prefix", "eval")
        if (evaluator := self._evaluator(self._prefix)) is not None:
            self._nan[self._prefix] = 0.0
            evaluator.begin_run()
        return call()

    def _around_prediction(self, call: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
        """The last step stays open until the metrics have come."""
        evaluator = self._evaluator(self._prefix)
        if evaluator is None or self._prefix not in self._nan:
            return call()
        evaluator.begin_step(arguments.get("inputs"))
        result = call()
        if is_one_number(result[0]):
            self._nan[self._prefix] += 0 * result[0].detach().reshape(()).double()
        return result

    def _around_preemption(self, call: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
        self._was_preempted = True
        return call()


def _prefix_of(metrics: Mapping[str, Any]) -> str | None:
    """Each evaluation has its speed among its metrics, as in `eval_wiki_steps_per_second`."""
    speed = "_steps_per_second"
    return next((key.removesuffix(speed) for key in metrics if key.endswith(speed)), None)


def _tag(prefix: str) -> str:
    """`eval` is "val", and `eval_wiki` is "val_wiki"."""
    first, *rest = prefix.split("_")
    return "_".join([{"eval": "val", "train": "train_eval"}.get(first, first), *rest])


def _calling_trainer() -> Any:
    """A hook gets the model and the optimizer, but not the `Trainer` whose method has called it."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((caller for caller in callers if isinstance(caller, transformers.Trainer)), None)
