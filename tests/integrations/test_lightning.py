"""The callback, with the real Trainer and a tiny classifier."""

import math
import os
import signal

import lightning
import optuna
import pytest
import torch
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, OnExceptionCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ignite_trackers import read_run, record_metric
from ignite_trackers.integrations.lightning import TrackerCallback
from tests.monitors.programs import OF_TIME
from tests.support.engines import our_warnings
from tests.support.manual import ROOT
from tests.support.processes import free_port
from tests.support.scripts import run_script

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


QUIET = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
QUIET["accelerator"] = "cpu"


def loader(count):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), 4)


class Classifier(lightning.LightningModule):
    """With 42 samples and two batches in a step, an epoch has six steps, of which the last has one short batch."""

    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 2))
        self.seen = []

    def before(self, step):
        pass

    def training_step(self, batch, index):
        self.before(self.global_step + 1)
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.seen.append((self.global_step + 1, loss.item(), len(batch[0])))
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        if index == 0:
            self.log("first", float(self.current_epoch))
        record_metric("size", len(batch[0]))
        return loss

    def validation_step(self, batch, index):
        logits = self.layers(batch[0])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

    def test_step(self, batch, index):
        self.log("test_loss", 0.25)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fit(module, callbacks, checkpoint=None, **options):
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    given = {"max_epochs": 2, "accumulate_grad_batches": 2, **QUIET, "enable_checkpointing": saves, **options}
    trainer = lightning.Trainer(callbacks=callbacks, **given)
    trainer.fit(module, loader(42), loader(10), ckpt_path=checkpoint)
    return trainer


def means(seen, every):
    windows = {}
    for step, loss, size in seen:
        windows.setdefault(math.ceil(step / every) * every, []).append((loss * size, size))
    return [(step, pytest.approx(sum(t for t, _ in each) / sum(n for _, n in each))) for step, each in windows.items()]


def kinds(run):
    return [finding["kind"] for finding in run.findings if finding["kind"] not in OF_TIME]


def test_the_run_has_exact_means_and_what_the_module_logs_and_training_is_unchanged(folder):
    module = Classifier()
    trainer = fit(module, [TrackerCallback(folder, log_every_iters=4, strict=True)])
    last = {name: pytest.approx(float(value)) for name, value in trainer.callback_metrics.items()}
    trainer.test(module, loader(4), verbose=False)
    trainer.validate(module, loader(4), verbose=False)
    run = read_run(folder)
    assert (run.status, kinds(run), run.config["width"]) == ("finished", [], 8)
    assert run.scalars("loss-train/loss") == means(module.seen, 4) == run.scalars("metrics-train/train_loss_step")
    assert run.scalars("metrics-train/train_loss_epoch") == means(module.seen, 6)
    assert run.scalars("metrics-train/first") == [(4, 0), (8, 1)]
    assert run.scalars("lr-train/0") == [(step, pytest.approx(0.1 / step)) for step in (4, 8, 12)]
    assert run.scalars("loss-val/loss")[1:] == [(12, last["val_loss"])]
    assert run.scalars("metrics-val/val_acc")[1:] == [(12, last["val_acc"])]
    assert run.scalars("metrics-train/size")[0] == (4, 4)
    assert run.scalars("throughput-train/samples_seen")[-1] == (12, 84)
    assert (run.scalars("loss-test/loss"), run.has("loss-final_val/loss")) == ([(12, 0.25)], True)
    assert {"no_update", "stale_gradients", "wrong_mode", "double_softmax"} <= set(run.checked)
    assert run.has("grad-train/norm")
    untracked = Classifier()
    fit(untracked, [])
    assert all(map(torch.equal, untracked.state_dict().values(), module.state_dict().values()))


def test_several_loaders_a_baseline_and_validation_within_a_step(folder):
    class Several(Classifier):
        def validation_step(self, batch, index, dataloader_idx=0):
            self.log("val_loss", self.global_step + dataloader_idx / 2)

    module, callback = Several(), TrackerCallback(folder)
    trainer = lightning.Trainer(
        callbacks=[callback], max_epochs=1, accumulate_grad_batches=2, val_check_interval=3, **QUIET
    )
    trainer.validate(module, [loader(4), loader(4)], verbose=False)
    trainer.fit(module, loader(42), [loader(4), loader(4)])
    run = read_run(folder)
    assert run.scalars("loss-val/loss") == [(step, step) for step in (0, 1, 3, 4)]
    assert run.scalars("metrics-val/val_loss/dataloader_idx_1")[-1] == (4, 4.5)


@pytest.mark.filterwarnings("ignore:.*this fit will run with no optimizer")
@pytest.mark.parametrize("habit", ["ends an epoch early", "has no optimizer"])
def test_what_lightning_allows_does_not_end_the_run(folder, habit):
    module = Classifier()
    if habit == "has no optimizer":
        module.configure_optimizers = lambda: None
    else:
        module.on_train_batch_start = lambda batch, index: -1 if index == 4 else None
    fit(module, [TrackerCallback(folder)])
    assert (read_run(folder).status, read_run(folder).has("loss-train/loss")) == ("finished", True)


def test_a_second_fit_goes_on_counting(folder):
    module = Classifier()
    trainer = fit(module, [TrackerCallback(folder, log_every_iters=3)])
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, loader(42), loader(10))
    assert read_run(folder).scalars("throughput-train/samples_seen")[-1] == (18, 126)


def test_a_checkpoint_of_an_unfinished_step_does_not_count_it(tmp_path, folder):
    module = Classifier()
    module.before = lambda step: step == 7 and raise_(ValueError())
    with pytest.raises(ValueError, match=r"^$"):
        fit(module, [TrackerCallback(folder, log_every_iters=3), OnExceptionCheckpoint(tmp_path, "last")])
    fit(Classifier(), [TrackerCallback(folder, log_every_iters=3)], tmp_path / "last.ckpt")
    assert [step for step, _ in read_run(folder).scalars("loss-train/loss")] == [3, 6, 9, 12]


def test_the_wait_for_each_batch_of_a_step_counts(folder, clock):
    class Slow(Classifier):
        def before(self, step):
            clock.spend(1)

        def on_before_batch_transfer(self, batch, index):
            clock.spend(0.25 * self.training)
            return batch

    fit(Slow(), [TrackerCallback(folder, log_every_iters=4)], max_steps=4)
    last = read_run(folder).last_values
    assert last["timing-train/secs_per_iter"] == pytest.approx(2)
    assert last["timing-train/secs_per_get_batch"] == pytest.approx(0.5)


def test_with_two_optimizers_the_curves_count_global_steps(folder):
    class Manual(Classifier):
        automatic_optimization = False

        def training_step(self, batch, index):
            for number, optimizer in enumerate(self.optimizers()):
                loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1]) * (math.nan if index == 8 else 1)
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
                self.log(f"loss_{number}", loss)

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.layers[0], self.layers[2])]

    with our_warnings():
        fit(Manual(), [TrackerCallback(folder, log_every_iters=8)], accumulate_grad_batches=1, max_epochs=1)
    run = read_run(folder)
    assert [step for step, _ in run.scalars("loss-train/loss_1")] == [8, 16, 22]
    (finding,) = [each for each in run.findings if each["key"] == "loss_0"]
    assert (finding["step"], "On the curves, that is about step 18" in finding["message"]) == (9, True)


def raise_(error):
    raise error


@pytest.mark.parametrize(
    ("action", "status"),
    [
        (lambda: raise_(ValueError("planted")), "failed"),
        (lambda: raise_(KeyboardInterrupt()), "interrupted"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "interrupted"),
    ],
    ids=["an error", "Ctrl-C", "SIGTERM"],
)
def test_the_true_ending(folder, action, status):
    module = Classifier()
    module.before = lambda step: step == 9 and action()
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises((ValueError, SystemExit)):
            fit(module, [TrackerCallback(folder)])
    finally:
        signal.signal(signal.SIGINT, on_ctrl_c)  # Lightning leaves it ignored.
    run = read_run(folder)
    assert (run.status, run.scalars("loss-train/loss")[-1][0]) == (status, 8)
    assert (run.error and run.error["step"]) == (9 if status == "failed" else None)


@pytest.mark.parametrize("is_made_with_us", [True, False])
def test_one_curve_through_a_resume_in_the_middle_of_a_window(tmp_path, folder, caplog, is_made_with_us):
    def saving(name):
        return ModelCheckpoint(tmp_path / name, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)

    fit(Classifier(), [TrackerCallback(folder, log_every_iters=4), saving("True")])
    unbroken = read_run(folder)
    fit(Classifier(), [saving("False")])
    fit(Classifier(), [TrackerCallback(folder, log_every_iters=4)], tmp_path / f"{is_made_with_us}/epoch=0.ckpt")
    run = read_run(folder)
    assert ([step for step, _ in run.scalars("loss-train/loss")], run.resumes) == ([4, 8, 12], [6])
    assert (run.scalars("loss-train/loss") == unbroken.scalars("loss-train/loss")) == is_made_with_us
    for key in ("loss-val/loss", "metrics-train/train_loss_epoch"):
        assert run.scalars(key) == unbroken.scalars(key)
    said = [record.message for record in caplog.records if record.name == "ignite_trackers"]
    assert [line for line in said if " run in " in line] == [
        f"New run in {folder}",
        f"Resuming the run in {folder} after step 6",
    ]


class OnRanks(Classifier):
    fails = False

    def __init__(self):
        super().__init__()
        self.layers[1] = nn.Tanh()  # Each rank's last batch has one sample.

    def before(self, step):
        if self.fails and (self.global_rank, step) == (1, 5):
            raise ValueError("planted on rank 1")

    def on_train_end(self):
        torch.save(self.seen, f"seen {self.global_rank}")


SCRIPT = """
import sys
import lightning
from tests.distributed.training import set_patience
from tests.integrations.test_lightning import OnRanks, TrackerCallback, fit

set_patience()
if __name__ == "__main__":
    module = OnRanks()
    module.fails = sys.argv[2] == "fails"
    fit(module, [TrackerCallback("run", log_every_iters=3)], devices=2, strategy=sys.argv[1])
"""


def launch(tmp_path, *arguments):
    (tmp_path / "train.py").write_text(SCRIPT)
    path = f"{ROOT}{os.pathsep}{os.environ['PYTHONPATH']}"
    variables = {"PYTHONPATH": path, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ended = run_script("train.py", *arguments, cwd=tmp_path, variables=variables)
    assert not [path for path in (tmp_path / "run").iterdir() if path.name.startswith("job-")]
    return ended, read_run(tmp_path / "run")


def test_ddp_spawn_gives_one_run_with_the_means_of_both_ranks(tmp_path):
    ended, run = launch(tmp_path, "ddp_spawn", "")
    assert ended.returncode == 0, ended.stderr
    seen = sorted(each for rank in (0, 1) for each in torch.load(tmp_path / f"seen {rank}"))
    assert (run.status, kinds(run), run.scalars("loss-train/loss")) == ("finished", [], means(seen, 3))


def test_under_ddp_the_run_has_the_error_of_the_rank_that_crashed(tmp_path):
    _, run = launch(tmp_path, "ddp", "fails")
    assert (run.status, run.error["rank"], run.error["step"]) == ("failed", 1, 5)
    assert run.error["message"] == "planted on rank 1"


def test_the_logger_is_there_once_it_runs_and_takes_the_options_of_setup_tracking(folder):
    derived = {"twice": lambda means: 2 * means.losses["loss"]}
    callback = TrackerCallback(folder, name="mine", derived=derived, ignore_findings="wrong_mode")
    module = Classifier()
    module.on_train_epoch_end = lambda: callback.logger.log({"direct": 7}, module.global_step)
    assert callback.logger is None
    fit(module, [callback], max_epochs=1)
    run = read_run(folder)
    assert (run.name, run.scalars("direct"), "wrong_mode" in run.checked) == ("mine", [(6, 7)], False)
    assert run.scalars("metrics-train/twice") == [(6, pytest.approx(2 * run.last_values["loss-train/loss"]))]


def test_what_is_logged_in_other_hooks_arrives(folder):
    class Hooked(Classifier):
        def on_before_optimizer_step(self, optimizer):
            self.log("stepping", 1.0)

        def on_train_epoch_end(self):
            self.log_dict({"trained": 2.0 + self.current_epoch})

        def on_validation_epoch_end(self):
            self.log("validated", 4.0 + self.current_epoch)

    fit(Hooked(), [TrackerCallback(folder, log_every_iters=4)])
    run = read_run(folder)
    assert run.scalars("metrics-train/stepping") == [(4, 1), (8, 1), (12, 1)]
    assert run.scalars("metrics-train/trained") == [(6, 2), (12, 3)]
    assert run.scalars("metrics-val/validated") == [(6, 4), (12, 5)]


def test_a_trial_that_is_pruned_is_no_failure(folder):
    module = Classifier()
    module.before = lambda step: step == 3 and raise_(optuna.TrialPruned())
    with pytest.raises(optuna.TrialPruned):
        fit(module, [TrackerCallback(folder)])
    run = read_run(folder)
    assert (run.status, run.error, kinds(run)) == ("pruned", None, [])


def test_a_wrong_option_is_refused_at_once(folder):
    with pytest.raises(TypeError, match="log_every"):
        TrackerCallback(folder, log_every=4)


@pytest.mark.parametrize(
    "option",
    [{"trackers": "jsnol"}, {"on_existing": "apend"}, {"log_every_iters": 0}, {"ignore_findings": "x"}, {"timeout": 0}],
)
def test_so_is_a_wrong_value(folder, option):
    with pytest.raises(ValueError, match=r"jsnol|on_existing|log_every_iters|ignore_findings|timeout"):
        TrackerCallback(folder, **option)


def test_what_is_logged_after_a_batch_is_no_validation_score(folder):
    class Hooked(Classifier):
        def on_train_batch_end(self, *_):
            self.log("after", float(self.global_step))

    fit(Hooked(), [TrackerCallback(folder)])
    run = read_run(folder)
    assert not run.has("metrics-val/after")
    assert {(6, 6), (12, 12)} <= set(run.scalars("metrics-train/after"))


def test_an_option_may_be_a_generator(folder):
    fit(Classifier(), [TrackerCallback(folder, trackers=(name for name in ["jsonl"]))])
    assert [step for step, _ in read_run(folder).scalars("loss-train/loss")] == [12]
