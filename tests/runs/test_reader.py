"""One reader serves `read_run`, `ls` and `watch`, and reading again costs only what is new."""

import json
import random
import re
import shutil
import time
from types import SimpleNamespace

import pytest
from torch.utils.tensorboard import SummaryWriter

from ignite_trackers import JsonlTracker, Record, RunInfo, TrackerLogger, TrackerWarning, read_run
from ignite_trackers.cli import main
from ignite_trackers.report import listing
from ignite_trackers.runs.data import RunData
from ignite_trackers.runs.reader import RunReader
from ignite_trackers.storage import lines
from ignite_trackers.trackers.tensorboard import event_file
from tests.support.stored import flat, loop


def printed(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


@pytest.fixture
def parsed(monkeypatch):
    """The lines that have been parsed."""
    texts = []
    parse = lines.parse
    monkeypatch.setattr(lines, "parse", lambda text: texts.append(text) or parse(text))
    return texts


def shown(history):
    """All that a user can see of a run."""
    run = RunData(history)
    curves = {key: (run.scalars(key), run.x_values(key, "time").tolist()) for key in run.last_values}
    return curves, run.media, run.run_id, run.name, run.config, run.resumes, run.damage, run.stored_findings


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("length", [100, 3000])
def test_every_command_says_where_a_resumed_loop_ends(folder, capsys, with_state, length):
    with TrackerLogger(folder, "jsonl") as logger:
        loop(logger, 1, 1, 50)
        state = logger.state_dict()
        loop(logger, 1, 51, length)
    with TrackerLogger(folder, "jsonl") as logger:
        if with_state:
            logger.load_state_dict(state)
        loop(logger, 2, 51, 60)
    assert read_run(folder).scalars("a") == flat(1, 1, 50) + flat(2, 51, 60)
    (row,) = json.loads(printed(capsys, "ls", folder, "--json"))
    assert (row["step"], row["values"]) == (60, {"a": 2})
    assert re.search(r"step 60,.*\na +2 ", printed(capsys, "watch", folder), re.DOTALL)
    assert "finished, at step 60 " in printed(capsys, "report", folder)


def test_ls_has_the_scores_of_a_job_that_appends(folder, capsys):
    with TrackerLogger(folder, "jsonl") as trainer:
        loop(trainer, 1, 1, 200)
        trainer.flush()
        with TrackerLogger(folder, "jsonl", on_existing="append") as scorer:
            scorer.log({"fid": 7}, 100)
        (row,) = json.loads(printed(capsys, "ls", folder, "--json"))
    assert (row["step"], row["values"]) == (200, {"a": 1, "fid": 7})


class Launches:
    """Random launches in one folder, each with its own tracker, and what else can happen to their files."""

    def __init__(self, folder, seed):
        self.folder = folder
        self.path = folder / "metrics.jsonl"
        self.random = random.Random(seed)
        self.clock = 0
        self.runs = 0
        self.beside = []
        self.start_over()

    def open(self, **options):
        self.clock += 1
        tracker = JsonlTracker(keep_open=False)
        tracker.open_run(RunInfo(self.folder, self.folder, f"run-{self.runs}", time=self.clock, **options))
        tracker.flush()
        return tracker

    def write(self, tracker, step, keys, **fields):
        self.clock += 1
        tracker.write(Record(step, dict.fromkeys(keys, float(self.clock)), time=self.clock, **fields))
        tracker.flush()

    def start_over(self):
        if self.folder.exists():
            self.folder.rename(self.folder.with_name(f"earlier-{self.runs}"))
        self.runs += 1
        self.step = 0
        self.beside = []
        self.tracker = self.open(name=f"number {self.runs}")
        self.write(self.tracker, 0, [], config={"run": self.runs})
        self.train()

    def train(self):
        for _ in range(self.random.choice([2, 3, 9, 40])):
            self.step += 1
            self.write(self.tracker, self.step, ["loss"])
            if self.step % 4 == 0:
                self.write(self.tracker, self.step, ["val"])
            if self.step % 7 == 0:
                finding = {"kind": "spike", "message": "A spike.", "step": self.step}
                self.write(self.tracker, self.step - 2, ["late"], notes={"findings": [finding]})

    def resume(self):
        self.step = self.random.randint(max(self.step - 20, 1), self.step)
        after = self.step + self.random.choice([0, 0.5])
        kinds = [{"resume_after": after}, {"replaces": "tails"}, {"resume_after": after, "replaces": "tails"}]
        self.tracker = self.open(**self.random.choice(kinds))

    def score(self):
        self.tracker = self.open(replaces=self.random.choice(["points", "nothing"]))
        self.write(self.tracker, self.random.randint(1, self.step), ["val"])

    def append_beside(self):
        if not self.beside or self.random.random() < 0.4:
            self.beside.append(self.open(part=f"added-{self.clock}", replaces="nothing"))
        self.write(self.random.choice(self.beside), self.step, ["fid"])

    def remove_a_part(self):
        self.beside = []
        for path in sorted(self.folder.glob("metrics.added-*"))[:1]:
            path.unlink()

    def cut(self):
        stored = self.path.read_bytes().splitlines(keepends=True)
        self.path.write_bytes(b"".join(stored[: self.random.randint(3, len(stored))]))

    def cut_and_grow(self):
        self.cut()
        self.train()

    def replace(self):
        """As an editor does. Its backup keeps the file system from giving the new file the old one's number."""
        self.clock += 1
        backup = self.path.rename(self.path.with_name(f"backup-{self.clock}"))
        self.path.write_bytes(backup.read_bytes().replace(b'"config":{"run"', b'"config":{"RUN"'))

    def act(self):
        common = [self.train, self.resume, self.append_beside] * 3
        rare = [self.score, self.remove_a_part, self.cut, self.cut_and_grow, self.replace, self.start_over]
        self.random.choice(common + rare)()


@pytest.mark.parametrize("seed", range(25))
def test_reading_on_equals_reading_afresh_and_the_end_agrees_with_the_whole(folder, seed):
    launches = Launches(folder, seed)
    reader = RunReader(folder)
    follower = RunReader(folder, listing._END._replace(findings=True))
    for _ in range(30):
        launches.act()
        if launches.random.random() < 0.3:  # The last line is written in two pieces, of which either may be short.
            content = launches.path.read_bytes()
            written = len(content) - launches.random.choice([1, 2, 30])
            launches.path.write_bytes(content[:written])
            assert shown(reader.read()) == shown(RunReader(folder).read())
            follower.read()
            with launches.path.open("ab") as file:
                file.write(content[written:])
        elif launches.random.random() < 0.3:
            continue
        assert shown(reader.read()) == shown(RunReader(folder).read())
        whole = read_run(folder)
        watched = RunData(follower.read())
        assert watched.stored_findings == whole.stored_findings
        for end in (listing.read_end(str(folder)), watched):
            assert (end.step_reached, end.last_values["loss"]) == (whole.step_reached, whole.last_values["loss"])
            assert end.last_values.items() <= whole.last_values.items()


@pytest.mark.parametrize("beside", [False, True])
def test_reading_again_parses_only_the_new_lines(folder, parsed, beside):
    with TrackerLogger(folder, "jsonl") as logger:
        loop(logger, 1, 1, 300)
    reader = RunReader(folder)
    reader.read()
    with TrackerLogger(folder, "jsonl") as logger:
        loop(logger, 2, 101, 110)
        logger.flush()
        if beside:
            with TrackerLogger(folder, "jsonl", on_existing="append") as scorer:
                scorer.log({"fid": 1}, 100)
        parsed.clear()
        reader.read()
        assert len(parsed) == 11 + 2 * beside
        loop(logger, 2, 111, 113)
        logger.flush()
        parsed.clear()
        run = RunData(reader.read())
        assert len(parsed) == 3
    assert (run.scalars("a"), run.has("fid")) == (flat(1, 1, 100) + flat(2, 101, 113), beside)


def test_ls_parses_as_much_of_a_long_run_as_of_a_short_one(tmp_path, parsed, capsys):
    counts = []
    for length in (200, 5000):
        with TrackerLogger(tmp_path / str(length), "jsonl") as logger:
            loop(logger, 1, 1, length - 100)
            logger.log({"val/acc": 0.5}, length - 100)
            loop(logger, 1, length - 99, length)
        parsed.clear()
        assert "0.5" in printed(capsys, "ls", tmp_path / str(length))
        counts.append(len(parsed))
    assert counts[0] == counts[1] < 100


def test_watch_parses_each_line_once_and_keeps_an_early_finding(folder, parsed, capsys, monkeypatch):
    tracker = JsonlTracker(folder)
    tracker.write(Record(1, notes={"findings": [{"kind": "spike", "message": "It jumped.", "step": 1}]}))
    for step in range(1, 501):
        tracker.write(Record(step, {"loss": 1.0}))
    tracker.flush()
    counts = []

    def train_on(seconds):
        counts.append(len(parsed))
        if len(counts) == 3:
            raise KeyboardInterrupt
        tracker.write(Record(500 + len(counts), {"loss": 2.0}))
        tracker.flush()

    monkeypatch.setattr(listing, "time", SimpleNamespace(sleep=train_on, time=time.time))
    frames = printed(capsys, "watch", folder)
    tracker.close()
    assert counts == [82, 83, 84]
    assert re.findall(r"step (\d+),", frames) == ["500", "501", "502"]
    assert frames.count("spike: It jumped.") == 3


def test_event_files_are_read_on_from_where_they_ended(tmp_path, folder, monkeypatch):
    def events_of(name, value, steps):
        with SummaryWriter(tmp_path / name) as writer:
            for step in steps:
                writer.add_scalar("loss", value, step)
        return next((tmp_path / name).iterdir()).read_bytes()

    contents = {"1": events_of("1", 1, range(1, 21)), "2": events_of("2", 2, range(11, 16))}
    sizes = []
    forward = event_file.frames_in
    monkeypatch.setattr(
        event_file, "frames_in", lambda file, size: sizes.append(size - file.tell()) or forward(file, size)
    )
    folder.mkdir()
    reader = RunReader(folder)
    for name, content in contents.items():
        for start in range(0, len(content), 37):
            with (folder / f"events.out.tfevents.{name}").open("ab") as file:
                file.write(content[start : start + 37])
            sizes.clear()
            history = reader.read()
            assert sum(sizes) < 200
            assert shown(history) == shown(RunReader(folder).read())
    assert RunData(history).scalars("loss") == flat(1, 1, 10) + flat(2, 11, 15)
    assert listing.read_end(str(folder)).step_reached == 15
    (folder / "events.out.tfevents.2").unlink()
    assert RunData(reader.read()).scalars("loss") == flat(1, 1, 20)


def test_a_point_that_was_blanked_in_an_event_file_is_noticed(folder):
    reader = RunReader(folder)
    with TrackerLogger(folder, "tensorboard") as logger:
        loop(logger, 1, 1, 9)
        logger.log({"val": 1}, 9)
    reader.read()
    with TrackerLogger(folder, "tensorboard") as logger:
        loop(logger, 2, 4, 5)
    assert shown(reader.read()) == shown(RunReader(folder).read())
    assert RunData(reader.read()).scalars("a") == flat(1, 1, 3) + flat(2, 4, 5)


def test_one_changed_byte_in_an_event_file_costs_one_event(folder):
    with SummaryWriter(folder) as writer:
        for step in range(3):
            writer.add_scalar("loss", 1, step)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes().replace(b"loss", b"lost", 1))
    with pytest.warns(TrackerWarning, match="damaged"):
        assert read_run(folder).scalars("loss") == flat(1, 1, 2)


def test_a_run_that_is_gone_is_missed_and_found_again(folder):
    reader = RunReader(folder)
    for value in (1, 2):
        with TrackerLogger(folder, "jsonl") as logger:
            loop(logger, value, 1, 2)
        assert RunData(reader.read()).scalars("a") == flat(value, 1, 2)
        shutil.rmtree(folder)
        with pytest.raises(FileNotFoundError, match="no folder"):
            reader.read()


def test_the_module_that_installed_scripts_name_has_the_command():
    from ignite_trackers.runs import cli

    assert cli.main is main
