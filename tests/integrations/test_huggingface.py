"""The callback, with the real Trainer and a tiny GPT-2."""

import math
import os
import signal

import optuna
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers import TrainerCallback as Hooks

from ignite_trackers import ThroughputMonitor, read_run, record_metric
from ignite_trackers.integrations.huggingface import TrackerCallback
from tests.distributed.training import set_patience
from tests.monitors.programs import OF_TIME
from tests.support.engines import our_warnings
from tests.support.processes import run_ranks
from tests.support.waiting import eventually


def samples(count):
    """With unequal numbers of tokens to score."""
    tokens = torch.randint(16, (count, 8), generator=torch.Generator().manual_seed(count))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) > 1 + index % 7, -100)}
        for index, row in enumerate(tokens)
    ]


class At(Hooks):
    def __init__(self, step, action, hook="on_pre_optimizer_step"):
        def act(args, state, control, **kwargs):
            if state.global_step + 1 == step:
                action(kwargs)

        setattr(self, hook, act)


def make(tmp_path, callbacks, kind=Trainer, dropout=0.1, trainer=None, **arguments):
    """Six steps of two batches in each of two epochs, of which the last has one short batch."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(
            vocab_size=16,
            n_embd=16,
            **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout),
            n_layer=1,
            n_head=1,
            bos_token_id=0,
            eos_token_id=0,
        )
    )
    given = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    given |= {"logging_steps": 4, "eval_strategy": "epoch", "save_strategy": "no", "learning_rate": 0.01}
    args = TrainingArguments(tmp_path / "checkpoints", use_cpu=True, disable_tqdm=True, **given | arguments)
    data = {"train_dataset": samples(42), "eval_dataset": samples(10), **(trainer or {})}
    return kind(model, args, callbacks=callbacks, **data)


def theirs(trainer, key):
    return [(row["step"], pytest.approx(row[key], rel=1e-5)) for row in trainer.state.log_history if key in row]


def kinds(run):
    return [finding["kind"] for finding in run.findings if finding["kind"] not in OF_TIME]


def own_loss(outputs, labels, num_items_in_batch):
    return (
        torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
        / num_items_in_batch
    )


class Subclassed(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        record_metric("length", inputs["input_ids"].shape[1])
        return (2 * outputs.loss, outputs) if return_outputs else 2 * outputs.loss


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing_factor": 0.1}, {"trainer": {"compute_loss_func": own_loss}}, {"kind": Subclassed}]
)
def test_the_run_has_the_trainers_own_numbers_and_training_is_unchanged(tmp_path, folder, options):
    monitor = ThroughputMonitor(tokens=lambda batch: batch["input_ids"].numel())
    callback = TrackerCallback(folder, log_every_iters=4, monitors=[monitor], strict=True, config={"own": 1})
    trainer = make(tmp_path, [callback], **options)
    trainer.train()
    run = read_run(folder)
    assert (run.status, kinds(run), callback.logger.log_dir) == ("finished", [], folder)
    assert run.scalars("loss-train/loss") == theirs(trainer, "loss")
    assert run.scalars("loss-val/loss") == theirs(trainer, "eval_loss")
    assert run.scalars("lr-train/0") == theirs(trainer, "learning_rate")
    assert run.scalars("grad-train/norm_before_clipping") == theirs(trainer, "grad_norm")
    assert run.scalars("throughput-train/samples_seen")[-1] == (12, 84)
    assert run.scalars("throughput-train/tokens_seen")[-1] == (12, 84 * 8)
    assert {"grad-train/norm", "timing-train/secs_per_get_batch"} <= set(run.keys())
    assert {"no_update", "stale_gradients", "wrong_mode", "double_softmax"} <= set(run.checked)
    assert (run.config["model"]["n_embd"], run.config["learning_rate"], run.config["own"]) == (16, 0.01, 1)
    if "kind" in options:
        assert run.scalars("metrics-train/length") == [(4, 8), (8, 8), (12, 8)]
    untracked = make(tmp_path, [], **options)
    untracked.train()
    assert all(map(torch.equal, untracked.model.parameters(), trainer.model.parameters()))


def test_several_sets_own_logs_and_the_best_models_score(tmp_path, folder):
    given = {"eval_dataset": {"a": samples(10), "b": samples(6)}, "compute_metrics": lambda _: {"score": 0.5}}
    best = {"load_best_model_at_end": True, "save_strategy": "epoch", "metric_for_best_model": "a_loss"}
    callbacks = [TrackerCallback(folder, strict=True), At(3, lambda _: trainer.log({"own": 7}))]
    trainer = make(tmp_path, callbacks, trainer=given, greater_is_better=True, **best)
    trainer.train()
    curve = theirs(trainer, "eval_a_loss")
    final = trainer.evaluate()
    tested = trainer.predict(samples(4)).metrics
    run = read_run(folder)
    assert (run.status, run.scalars("loss-val_a/loss"), run.scalars("metrics-train/own")) == (
        "finished",
        curve,
        [(2, 7)],
    )
    assert run.scalars("metrics-val_b/score") == [(6, 0.5), (12, 0.5)]
    assert run.scalars("loss-final_val_a/loss") == [(12, final["eval_a_loss"])]
    assert run.scalars("loss-test/loss") == [(12, tested["test_loss"])]


def test_what_other_callbacks_do_in_an_evaluation(tmp_path, folder, clock):
    def predict_and_draw(_):
        trainer.predict(samples(4))
        trainer.log({"eval_perplexity": 3})

    slow = At(7, lambda _: clock.spend(60), "on_evaluate")
    given = {"compute_metrics": lambda _: {"survival_time": 2}}
    trainer = make(tmp_path, [At(7, predict_and_draw, "on_evaluate"), TrackerCallback(folder), slow], trainer=given)
    trainer.train()
    make(tmp_path, [TrackerCallback(folder)]).evaluate()
    run = read_run(folder)
    assert (run.scalars("loss-val/loss"), run.has("loss-final_val/loss")) == (theirs(trainer, "eval_loss"), True)
    assert (run.scalars("metrics-val/perplexity"), run.scalars("metrics-test/survival_time")) == ([(6, 3)], [(6, 2)])
    assert run.last_values["timing-train/secs_per_get_batch"] < 1


@pytest.mark.parametrize(("error", "status"), [(ValueError("planted"), "failed"), (KeyboardInterrupt(), "interrupted")])
def test_the_ending_has_its_step(tmp_path, folder, error, status):
    def crash(_):
        raise error

    with pytest.raises(type(error)):
        make(tmp_path, [TrackerCallback(folder), At(7, crash)]).train()
    run = read_run(folder)
    assert (run.status, run.scalars("loss-train/loss")[-1][0]) == (status, 6)
    if status == "failed":
        assert (run.error["step"], "in crash" in run.error["traceback"]) == (7, True)


def test_a_callback_that_is_added_later_sees_an_error_of_the_step(tmp_path, folder):
    trainer = make(tmp_path, [At(2, lambda given: setattr(given["model"], "lm_head", None))])
    trainer.add_callback(TrackerCallback(folder))
    with pytest.raises(TypeError):
        trainer.train()
    assert read_run(folder).error["step"] == 3


def test_a_dead_models_loss_is_nan(tmp_path, folder):
    kill = At(7, lambda given: given["model"].lm_head.weight.data.fill_(math.nan), "on_step_begin")
    with our_warnings():
        make(tmp_path, [TrackerCallback(folder, log_every_iters=4), kill]).train()
    run = read_run(folder)
    assert [math.isnan(loss) for _, loss in run.scalars("loss-train/loss")] == [False, True, True]
    assert math.isnan(run.scalars("loss-val/loss")[-1][1])
    assert ("nonfinite", 7) in [(finding["kind"], finding["step"]) for finding in run.findings]


def test_sigterm_with_a_checkpoint_just_in_time_is_an_interruption(tmp_path, folder):
    def preempt(_):
        (manager,) = [each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]
        manager.kill_wait = 0
        os.kill(os.getpid(), signal.SIGTERM)
        eventually(lambda: manager.is_checkpoint_requested)

    trainer = make(tmp_path, [TrackerCallback(folder), At(9, preempt, "on_optimizer_step")], enable_jit_checkpoint=True)
    trainer.train()
    assert (read_run(folder).status, read_run(folder).step_reached) == ("interrupted", 9)


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize("is_made_with_us", [True, False])
def test_one_curve_through_a_resume_in_the_middle_of_a_window(tmp_path, folder, is_made_with_us, restores):
    # Without dropout, since the Trainer's evaluation draws random numbers after the checkpoint.
    saving = {
        "dropout": 0.0,
        "save_strategy": "steps",
        "save_steps": 3,
        "restore_callback_states_from_checkpoint": restores,
    }
    make(tmp_path, [TrackerCallback(folder, log_every_iters=4)], **saving).train()
    unbroken = read_run(folder).scalars("loss-train/loss")
    if not is_made_with_us:
        make(tmp_path, [], **saving).train()
    callback = TrackerCallback(folder, log_every_iters=4)
    make(tmp_path, [callback], **saving).train(resume_from_checkpoint=str(tmp_path / "checkpoints/checkpoint-6"))
    run = read_run(folder)
    resumed = run.scalars("loss-train/loss")
    assert ([step for step, _ in resumed], run.resumes, run.status) == ([4, 8, 12], [6], "finished")
    assert [step for step, _ in run.scalars("loss-val/loss")] == [6, 12]
    assert (resumed[1][1] == pytest.approx(unbroken[1][1], rel=1e-6), callback.logger is not None) == (
        is_made_with_us,
        True,
    )


def test_a_wrong_option_is_refused_at_once(folder):
    with pytest.raises(TypeError, match="log_every"):
        TrackerCallback(folder, log_every=4)


def on_a_rank(rank, tmp_path):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    set_patience()
    options = {"dropout": 0.0, "per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 3}
    trainer = make(tmp_path, [TrackerCallback(tmp_path / "whole", log_every_iters=4)], **options)
    trainer.train()
    history = trainer.state.log_history
    checkpoint = str(tmp_path / "checkpoints/checkpoint-6")
    make(tmp_path, [TrackerCallback(tmp_path / "resumed", log_every_iters=4)], **options).train(checkpoint)
    return history


def test_two_ranks(tmp_path):
    history = run_ranks(on_a_rank, 2, tmp_path, deadline=170)[0].value
    whole, resumed = read_run(tmp_path / "whole"), read_run(tmp_path / "resumed")
    for ours, key in {"loss-train/loss": "loss", "loss-val/loss": "eval_loss"}.items():
        assert whole.scalars(ours) == [
            (row["step"], pytest.approx(row[key], rel=1e-5)) for row in history if key in row
        ]
    assert (whole.status, kinds(whole), "replicas_differ" in whole.checked) == ("finished", [], True)
    assert resumed.scalars("loss-train/loss") == [
        (step, pytest.approx(loss)) for step, loss in whole.scalars("loss-train/loss")[1:]
    ]


def test_the_logger_is_there_once_it_runs_and_takes_the_options_of_setup_tracking(tmp_path, folder):
    derived = {"twice": lambda means: 2 * means.losses["loss"]}
    callback = TrackerCallback(folder, name="mine", derived=derived, ignore_findings="wrong_mode", capture_output=True)
    speak = At(3, lambda _: print("in the third step"))
    trainer = make(tmp_path, [callback, speak, At(3, lambda _: callback.logger.log({"direct": 7}, 2))], max_steps=4)
    assert callback.logger is None
    trainer.train()
    run = read_run(folder)
    assert (run.name, run.scalars("direct"), "wrong_mode" in run.checked) == ("mine", [(2, 7)], False)
    assert run.scalars("metrics-train/twice") == [(4, pytest.approx(2 * run.last_values["loss-train/loss"]))]
    assert "in the third step\n" in run.output


def test_a_trial_that_is_pruned_is_no_failure(tmp_path, folder):
    def prune(_):
        raise optuna.TrialPruned

    with pytest.raises(optuna.TrialPruned):
        make(tmp_path, [TrackerCallback(folder), At(3, prune)]).train()
    run = read_run(folder)
    assert (run.status, run.error, kinds(run)) == ("pruned", None, [])


def test_the_users_own_rows_arrive_under_any_name_and_after_training(tmp_path):
    own = {"train_loss": 2, "runtime": 3, "learning_rate": 4}
    callbacks = [TrackerCallback(tmp_path / "run"), At(2, lambda _: trainer.log(dict(own)), "on_step_begin")]
    trainer = make(tmp_path, callbacks, max_steps=4, eval_strategy="no")
    trainer.train()
    trainer.log({"afterwards": 5})
    run = read_run(tmp_path / "run")
    logged = {key.removeprefix("metrics-train/"): run.scalars(key) for key in run.keys() if key.startswith("metrics")}  # noqa: SIM118
    assert logged == {**{name: [(1, value)] for name, value in own.items()}, "afterwards": [(4, 5)]}
