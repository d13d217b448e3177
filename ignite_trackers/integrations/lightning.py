"""A callback for Lightning's `Trainer`."""

import math
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from ignite_trackers.core.libraries import require_extra
from ignite_trackers.engine.recording import record_loss, record_metric
from ignite_trackers.handlers.loggers.logger import TrackerLogger
from ignite_trackers.integrations.driver import Driver, is_one_number
from ignite_trackers.windows.batches import count_samples

require_extra("lightning", "lightning")
from lightning.pytorch import Callback  # noqa: E402

_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision", "world_size")
_LOSS = re.compile(r"((val|valid|validation|test)[_/])?loss(_epoch)?(/dataloader_idx_0)?")


class TrackerCallback(Callback):
    """Gives a `Trainer`'s run all that `setup_tracking` gives Ignite's, on its `global_step`.

    Args:
        output_path: the run's folder.
        options: keyword options of `setup_tracking`. The default `trackers` have no console.
    """

    def __init__(self, output_path: str | os.PathLike[str], **options: Any) -> None:
        self._driver = Driver(output_path, options)
        self._loaded: dict[str, Any] = {}
        self._seen: dict[str, Any] = {}  # The latest value of each key of `self.log`.
        self._late: dict[str, Any] = {}  # What training logged after our hook, when an evaluation came next.
        self._trainer: Any = None  # While an epoch's values have yet to be logged.
        self._step = 0  # The `global_step` at the end of the last iteration.
        self._batch_ended = 0.0
        self._samples: Any = 0  # Those of the evaluation so far, and the sum of their returned losses.
        self._loss_sum: Any = None
        self._scores: dict[str, Any] = {}

    @property
    def logger(self) -> TrackerLogger | None:
        """From the start of training on, in the process that trains. It closes when `fit` ends."""
        return self._driver.logger

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_seen": {}, "_late": {}, "_scores": {}, "_trainer": None, "_loss_sum": None}

    def state_dict(self) -> dict[str, Any]:
        """Lightning saves it with its checkpoints."""
        if self._driver.is_running:
            self._log_the_epochs_values()
            self._driver.trainer.skip_wait()
        return {**self._driver.state(), "step": self._step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It is kept until training starts, since a checkpoint is also loaded for a test."""
        self._loaded = state_dict

    def on_train_start(self, trainer: Any, module: Any) -> None:
        config = {**getattr(trainer.datamodule, "hparams", {}), **module.hparams}
        config["trainer"] = {name: getattr(trainer, name) for name in _SETTINGS}
        # By hand, an iteration may step several optimizers, and `global_step` counts each.
        optimizers = [optimizer for optimizer in trainer.optimizers if optimizer.param_groups]
        steps_each = 1 if module.automatic_optimization else max(len(optimizers), 1)
        given = self._driver.options
        options = {
            "global_step_transform": given.get("global_step_transform") or (lambda *_: self._step),
            "log_every_iters": math.ceil((given.get("log_every_iters", 100) or 1) / steps_each),
        }
        self._driver.set_up(
            module, optimizers[0] if len(optimizers) == 1 else optimizers or None, ["val"], config, **options
        )
        self._step = trainer.global_step
        saved = self._loaded if self._loaded.get("step") == self._step and "logger" in self._loaded else None
        self._loaded = {}
        batches = trainer.num_training_batches
        lengths = {
            "epoch_length": math.ceil(batches / trainer.accumulate_grad_batches) if batches < math.inf else None,
            "max_epochs": trainer.max_epochs if (trainer.max_epochs or -1) > 0 else None,
            "max_iters": trainer.max_steps // steps_each if trainer.max_steps > 0 else None,
        }
        self._driver.trainer.state.dataloader = trainer.train_dataloader
        self._driver.begin(
            saved["iteration"] if saved else self._step // steps_each, trainer.current_epoch, lengths, saved
        )

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._log_the_epochs_values()
        self._driver.trainer.state.dataloader = trainer.train_dataloader
        if not self._driver.is_in_step:
            self._driver.trainer.begin_epoch()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if self._driver.is_in_step:
            self._driver.trainer.add_batch(batch, waited=time.perf_counter() - self._batch_ended)
        else:
            self._driver.begin_batch(batch)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = _returned_loss(outputs)
        if loss is not None:  # Lightning has divided it by the number of batches in a step.
            record_loss("loss", loss * trainer.accumulate_grad_batches)
        for name, value in self._logged_in_training(trainer).items():
            (record_loss if loss is None and "loss" in name.lower() else record_metric)(name, value)
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self._driver.end_step()
        self._batch_ended = time.perf_counter()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._trainer = trainer
        if not (self._driver.is_in_step and module.automatic_optimization):  # Else its gradients go into the next step.
            self._driver.end_step()
            self._driver.trainer.end_epoch()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._log_the_epochs_values()
        self._driver.end_step()
        self._driver.trainer.end_run()

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._driver.close(None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """Only this hook gets the original. Outside, Ctrl-C has become `SystemExit(1)`."""
        self._driver.close(exception)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._samples = 0
        self._loss_sum = None
        self._scores = {}
        if self._driver.is_running:
            self._late = self._logged_in_training(trainer)
            self._driver.evaluators["val"].begin_run()

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """The last step stays open until the epoch's values have come."""
        if self._driver.is_running:
            self._driver.evaluators["val"].begin_step(batch)

    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not self._driver.is_running:
            return
        logged = self._newly_logged(trainer)
        self._scores.update(logged)  # An earlier loader's results come while the next one runs.
        for name, value in logged.items():
            record_metric(name, value)
        if dataloader_idx == 0:
            samples = (self._driver.options.get("batch_size") or count_samples)(batch)
            self._samples = self._samples + samples
            if (loss := _returned_loss(outputs)) is not None:
                self._loss_sum = loss * samples + (0 if self._loss_sum is None else self._loss_sum)
        self._batch_ended = time.perf_counter()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        """Weighted by this rank's samples, the values become means over all ranks, also without `sync_dist`."""
        if not self._driver.is_running:
            self._log_scores("val", trainer)
            return
        scores = self._newly_logged(trainer)
        losses = {**{name: value for name, value in self._scores.items() if name.endswith("_idx_0")}, **scores}
        loss = next((losses[name] for name in losses if _LOSS.fullmatch(name)), None)
        if loss is None and self._loss_sum is not None:
            loss = self._loss_sum / self._samples
        record_loss("loss", loss, weight=self._samples)
        for name, value in scores.items():
            record_metric(name, value, weight=self._samples)
        self._driver.end_evaluation("val")
        self._batch_ended = time.perf_counter()

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._log_scores("test", trainer)

    def _log_scores(self, tag: str, trainer: Any) -> None:
        if not trainer.sanity_checking:
            scores = self._newly_logged(trainer)
            step = trainer.global_step or self._loaded.get("step", 0)  # Only `fit` restores it.
            losses = [{"loss": scores[name]} for name in scores if _LOSS.fullmatch(name)]
            self._driver.log(tag, {**scores, **(losses[0] if losses else {})}, step)

    def _log_the_epochs_values(self) -> None:
        """Lightning works them out after the last hook of the epoch."""
        trainer = self._trainer
        self._trainer = None
        if trainer is not None and self.logger is not None:
            values = self._logged_in_training(trainer)
            self.logger.log({f"metrics-train/{name}": value for name, value in values.items()}, self._step)

    def _logged_in_training(self, trainer: Any) -> dict[str, Any]:
        late = self._late
        self._late = {}
        return {**late, **self._newly_logged(trainer)}

    def _newly_logged(self, trainer: Any) -> dict[str, Any]:
        """`logged_metrics` keeps each key's latest value. A new one has other memory than the last, which is held."""
        logged = {name: value for name, value in trainer.logged_metrics.items() if hasattr(value, "data_ptr")}
        new = {
            name: value
            for name, value in logged.items()
            if name not in self._seen or self._seen[name].data_ptr() != value.data_ptr()
        }
        self._seen.update({name: value.detach() for name, value in new.items()})
        return new


def _returned_loss(outputs: Any) -> Any:
    loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return (loss.detach() if hasattr(loss, "detach") else loss) if is_one_number(loss) else None
