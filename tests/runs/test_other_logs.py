"""Logs as other trainers, users and spreadsheets write them."""

import csv
import io
import json
import math

import fsspec
import pytest

from ignite_trackers import TrackerLogger, TrackerWarning, read_run, read_runs
from ignite_trackers.cli import main
from ignite_trackers.runs import log_source
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.reader import RunReader

LOSS = [(1, 0.5), (2, 1234.25)]
CSV = "step,loss\n1,0.5\n2,1234.25\n"


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def state(step, total=4):
    rows = [{"loss": 1 / at, "step": at} for at in range(1, step + 1)]
    return json.dumps({"global_step": step, "log_history": rows, "max_steps": total}, indent=2)


def curves(run):
    return {key: run.scalars(key) for key in run.last_values}


KINDS = {
    "log.txt": (
        lines({"train_loss": 2, "test_coco_eval_bbox": [0.5, *[-1] * 10, 0.75], "epoch": 0}),
        {"train_loss": [(0, 2)], "test_coco_eval_bbox/AP": [(0, 0.5)], "test_coco_eval_bbox/ARl": [(0, 0.75)]},
    ),
    "metrics.json": (
        lines({"iteration": 19, "time": 0.5, "total_loss": 2}, {"bbox/AP": 30, "iteration": 20}),
        {"time": [(19, 0.5)], "total_loss": [(19, 2)], "bbox/AP": [(20, 30)]},
    ),
    "vis_data/scalars.json": (
        lines({"lr": 1, "data_time": 2, "time": 3, "step": 40}, {"acc": 4, "data_time": 5, "time": 6, "step": 1}),
        {"lr": [(40, 1)], "data_time": [(40, 2)], "time": [(40, 3)]}
        | {"acc": [(1, 4)], "val/data_time": [(1, 5)], "val/time": [(1, 6)]},
    ),
    "training.log": (
        "epoch,loss,val_loss\r\r\n0,2,NA\r\r\n1,1,3\r\r\n",
        {"loss": [(0, 2), (1, 1)], "val_loss": [(1, 3)]},
    ),
    "results.csv": ("     epoch,  train/box_loss\n         0,       1.5\n", {"train/box_loss": [(0, 1.5)]}),
    "progress.csv": (
        "time/iterations,time/total_timesteps,train/loss\n1,64,\n2,128,-3\n",
        {"time/iterations": [(64, 1), (128, 2)], "train/loss": [(128, -3)]},
    ),
    "phases.csv": ("epoch,phase,loss\n1,train,2\n1,val,3\n", {"train/loss": [(1, 2)], "val/loss": [(1, 3)]}),
    "long.csv": ("Step,metric,value\n1,loss,2\n1,acc,3\n", {"loss": [(1, 2)], "acc": [(1, 3)]}),
    "metrics.jsonl": (lines({"steps": 9}, {"step": 1, "val": {"loss": 2}}), {"val/loss": [(1, 2)]}),
    "history.json": (json.dumps([{"epoch": 1, "loss": 2}], indent=1), {"loss": [(1, 2)]}),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_reads_as_a_folder_as_a_file_and_from_a_parent(tmp_path, name):
    content, expected = KINDS[name]
    path = put(tmp_path / "run" / name, content)
    runs = [read_run(path), read_run(tmp_path / "run"), *read_runs(tmp_path), *read_runs(str(path) + "*")]
    assert [curves(run) for run in runs] == [expected] * 4


@pytest.mark.parametrize(
    "command",
    [
        *("ls {run}", "watch --once {run}", "report {run} --html {out}", "report {run} --json", "export {run}"),
        *("compare {run} --by loss", "replay {run} --to console"),
    ],
)
def test_every_command_reads_a_log(tmp_path, capsys, command):
    path = put(tmp_path / "mine.csv", "step,loss\n1,0.625\n")
    assert main([word.format(run=path, out=tmp_path / "out") for word in command.split()]) == 0
    assert "0.625" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.strip(),
        "sep=;\nMy run;\n;\nstep;loss\n1;0,5\n;\n2;1.234,25\n",
        'step,loss\n1,"0,5"\n2,"1 234,25"\n',
        '"step","loss",\n"1.0","5E-01",\n"2.0","1,234.25",\n',
        ",step,loss\n0,1,0.5\n1,2,1234.25\n",
        "step\tloss\n1\t0.5\nloss\tstep\n1234.25\t2\n",
    ],
)
def test_a_file_that_was_saved_again_reads_the_same(tmp_path, content):
    assert curves(read_run(put(tmp_path / "log.csv", content))) == {"loss": LOSS}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("<<<<<<< HEAD", "git's conflict markers"),
        ('3,"1,234"', "'loss' is '1,234'"),
        ("3.5,1", "step is '3.5'"),
        ("inf,1", "step is 'inf'"),
        ("3,1,2", "3 cells, and the header has 2"),
        ("Total,1234.75", "'Total' of the other rows"),
    ],
)
def test_a_bad_line_is_named_and_costs_only_itself(tmp_path, line, cause):
    with pytest.warns(TrackerWarning, match=f"In line 3, .*{cause}"):
        assert read_run(put(tmp_path / "log.csv", CSV.replace("\n2", f"\n{line}\n2"))).scalars("loss") == LOSS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("log.txt", "Starting epoch 1\n", "plain text"),
        ("metrics.json", '{"epoch": 3, "acc": 1}', "one JSON object"),
        ("metrics.json", '{\n"acc": 1\n}\n', "one JSON object"),
        ("scores.csv", "name,score\na,1\n", "lacks a column that counts.*'name', 'score'"),
        ("metrics.csv", CSV.encode("utf-16"), "UTF-8"),
        ("metrics.csv", "step,loss,loss\n1,2,3\n", "several columns named 'loss'"),
        ("curves.csv", "run,step,loss\na,1,2\n", "an export"),
        ("trainer_state.json", state(2)[:-9], "cut off"),
    ],
)
def test_what_is_no_log_is_refused_with_the_cause_and_ls_says_so(tmp_path, capsys, caplog, name, content, cause):
    path = put(tmp_path / "bad" / name, content)
    for location in (path, path.parent):
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            read_run(location)
    put(tmp_path / "good" / "metrics.csv", CSV)
    assert main(["ls", str(tmp_path)]) == 0
    assert str(path) in caplog.text + capsys.readouterr().err


def test_a_log_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(log_source, "MOST_BYTES", 10)
    with pytest.raises(ValueError, match="A log may have"):
        read_run(put(tmp_path / "log.csv", CSV))


def test_a_restart_says_what_it_hides(tmp_path, capsys):
    path = put(tmp_path / "log.csv", "epoch,loss,val_acc\n0,3,\n1,2,0.5\n2,1,0.75\n0,4,\n1,3,0.25\n")
    assert curves(read_run(path)) == {"loss": [(0, 4), (1, 3)], "val_acc": [(1, 0.25)]}
    assert read_run(path, with_hidden=True).scalars("loss") == [(0, 3), (1, 2), (2, 1), (0, 4), (1, 3)]
    assert main(["report", str(path)]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert "hides 5 of 8 points" in report
    assert "The best 'val_acc' is hidden: 0.75 at step 2" in report
    assert main(["compare", str(path), "--by", "val_acc", "--at", "max", "--with-hidden"]) == 0
    assert "0.75" in capsys.readouterr().out


def test_a_restart_keeps_its_own_first_rows(tmp_path):
    run = read_run(put(tmp_path / "log.csv", "step,val_loss,loss\n1,1,\n1,,2\n2,3,\n2,,4\n1,5,\n1,,6\n"))
    assert curves(run) == {"val_loss": [(1, 5)], "loss": [(1, 6)]}


@pytest.mark.parametrize(
    ("content", "steps", "remark"),
    [
        ("epoch,step,loss\n0,0,1\n0,1,1\n1,0,1\n1,1,1\n2,0,1\n", [0, 1, 2, 3, 4], "begins anew"),
        ("epoch,loss\n0,1\n0,2\n1,3\n", [0, 0, 1], "All are kept"),
        ("step,loss\n1,1\n,2\n", [1], "have no 'step'"),
        ("step,loss,date\n1,1,today\n", [1], "'date' (such as 'today')"),
    ],
)
def test_each_choice_is_said(tmp_path, caplog, content, steps, remark):
    assert list(read_run(put(tmp_path / "log.csv", content)).curve("loss")[0]) == steps
    assert caplog.text.count(remark) == 1


@pytest.mark.parametrize(
    "content",
    ["step,loss\r\n1,0.25\r\n2,0.125\r\n1,7\r\n", lines(*({"step": at, "loss": 0.25} for at in (1, 2, 3, 2)))],
)
def test_a_log_that_grows_reads_as_a_new_reader_would_read_it(tmp_path, content):
    path = put(tmp_path / "log.txt", content[: content.index("\n") + 1])
    reader = RunReader(path)
    for character in content[content.index("\n") + 1 :]:
        with path.open("ab") as file:
            file.write(character.encode())
        assert curves(RunData(reader.read())) == curves(RunData(RunReader(path).read()))
    assert reader.read() is reader.read()


def test_checkpoints_are_one_run_that_follows_the_furthest(tmp_path):
    put(tmp_path / "checkpoint-2" / "trainer_state.json", state(2, 10))
    reader = RunReader(tmp_path)
    assert RunData(reader.read()).status == "unknown"
    put(tmp_path / "trainer_state.json", state(3, 10))
    put(tmp_path / "checkpoint-10" / "trainer_state.json", state(10, 10))
    runs = [RunData(reader.read()), *read_runs(tmp_path)]
    assert [(run.status, run.last_step) for run in runs] == [("finished", 10)] * 2


@pytest.mark.parametrize("ours", [".", "tracking"])
def test_our_run_comes_before_a_trainers_files(tmp_path, ours):
    with TrackerLogger(tmp_path / ours, ["jsonl"]) as logger:
        logger.log({"ours": 1}, step=1)
    put(tmp_path / "checkpoint-2" / "trainer_state.json", state(2))
    put(tmp_path / "lightning_logs" / "version_0" / "metrics.csv", CSV)
    put(tmp_path / "metrics.csv", CSV)
    assert [run.keys() for run in (read_run(tmp_path / ours), *read_runs(tmp_path))] == [["ours"]] * 2
    assert read_run(tmp_path / "metrics.csv").status == "unknown"


def test_several_logs_in_a_folder_are_a_run_each(tmp_path):
    for name in ("a.csv", "b.csv"):
        put(tmp_path / name, CSV)
    assert [row["name"] for row in read_runs(tmp_path).rows()] == ["a.csv", "b.csv"]
    with pytest.raises(ValueError, match=r"holds 2 logs: a\.csv"):
        read_run(tmp_path)


def test_a_log_at_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    with fsspec.open(f"{url}/metrics.csv", "w") as file:
        file.write(CSV)
    assert [run.scalars("loss") for run in read_runs(url)] == [LOSS]


def test_settings_construct_nothing(tmp_path):
    put(tmp_path / "metrics.csv", CSV)
    settings = f"""
        lr: 1.0e-05
        sizes: &sizes !!python/tuple [1, 2]
        again: *sizes
        made: !!python/object/apply:os.mkdir [{json.dumps(str(tmp_path / "made"))}]
        args: !!python/object:argparse.Namespace {{depth: 3}}
        data: !!python/object/apply:pathlib.PosixPath [a, b]
    """
    put(tmp_path / "hparams.yaml", settings)
    expected = {"lr": 1e-5, "sizes": [1, 2], "again": [1, 2], "made": "os.mkdir", "args": {"depth": 3}, "data": "a/b"}
    assert read_run(tmp_path).config == expected
    assert not (tmp_path / "made").exists()


def test_damaged_settings_cost_no_curve(tmp_path):
    put(tmp_path / "results.csv", CSV)
    put(tmp_path / "args.yaml", "a: [")
    with pytest.warns(TrackerWarning, match=r"args\.yaml are left out"):
        assert read_run(tmp_path).scalars("loss") == LOSS


def test_findings_are_made_in_a_log(tmp_path):
    rows = [{"epoch": at, "loss": 1 / at, "val_loss": max(1, at / 3), "bbox/APs": math.nan} for at in range(1, 9)]
    run = read_run(put(tmp_path / "log.txt", lines(*rows)))
    assert [finding["kind"] for finding in run.findings] == ["overfitting"]
    with pytest.raises(ValueError, match="has no times"):
        run.x_values("loss", "time")


@pytest.mark.parametrize("is_a_file", [False, True])
@pytest.mark.parametrize("name", [*KINDS, "trainer_state.json"])
def test_the_commands_give_each_kind_under_its_own_names(tmp_path, capsys, name, is_a_file):
    content, expected = KINDS.get(name, (state(2), {"loss": [(1, 1), (2, 0.5)]}))
    path = put(tmp_path / "run" / name, content)
    location = str(path if is_a_file else tmp_path / "run")
    key, points = next(iter(expected.items()))

    def printed(command, *options):
        assert main([command, location, *options]) == 0
        return capsys.readouterr().out

    rows = list(csv.DictReader(io.StringIO(printed("export"))))
    assert {each: [(int(row["step"]), float(row[each])) for row in rows if row[each]] for each in expected} == expected
    (ranked,) = json.loads(printed("compare", "--by", key, "--higher", key, "--unfinished", "--json"))
    assert (ranked["key"], ranked["mean"]) == (key, points[-1][1])
    for command in (["ls", "--key", key], ["watch", "--once", "--key", key], ["report"]):
        assert key in printed(*command).split(), command
