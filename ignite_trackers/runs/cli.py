"""The `ignite-trackers` command."""

import argparse
import itertools
import shlex
import sys
import warnings
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from ignite_trackers.core.errors import TrackerWarning, as_shown
from ignite_trackers.core.formatting import encodable, printable
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.runs.history import History
from ignite_trackers.runs.locations import changing
from ignite_trackers.runs.page import render
from ignite_trackers.runs.replay import replay
from ignite_trackers.runs.report import as_json, as_text
from ignite_trackers.runs.restore import restore_before, restore_from
from ignite_trackers.runs.run import read_run
from ignite_trackers.storage.bucket import local_path, split_location
from ignite_trackers.trackers.base import BaseTracker
from ignite_trackers.trackers.mlflow.tracker import MLflowTracker
from ignite_trackers.trackers.registry import make_trackers
from ignite_trackers.trackers.wandb.tracker import WandbTracker


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ignite-trackers", description="Work with the runs that ignite_trackers stored.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    sender = commands.add_parser("replay", help="send a run to another destination")
    sender.set_defaults(command=_replay)
    sender.add_argument("run", metavar="RUN", help="the run's folder")
    sender.add_argument(
        "--to",
        required=True,
        type=str.lower,
        metavar="TRACKER",
        help="tensorboard, wandb, mlflow, clearml, jsonl, console or a plug-in",
    )
    sender.add_argument("--out", metavar="DIR", help="where to write (default: the run's folder)")
    sender.add_argument("--project", help="W&B's or ClearML's project, or MLflow's experiment")
    sender.add_argument("--name", help="the run's name there")
    sender.add_argument("--uri", help="MLflow's tracking URI")
    for option in ("entity", "group", "mode"):
        sender.add_argument(f"--{option}", help=f"W&B's {option}")
    sender.add_argument("--id", help="W&B's or MLflow's run id (default: a new one, so that no row is there twice)")

    reporter = commands.add_parser("report", help="print the findings, last and best values and time budget of runs")
    reporter.set_defaults(command=_report)
    reporter.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder")
    reporter.add_argument("--html", metavar="FILE", help="also write one self-contained page")
    reporter.add_argument("--json", action="store_true", help="print JSON in place of text")

    restorer = commands.add_parser("restore", help="take back what a launch hid or moved, as its notice says")
    restorer.set_defaults(command=_restore)
    restorer.add_argument("run", metavar="RUN", help="the run's folder")
    source = restorer.add_mutually_exclusive_group(required=True)
    source.add_argument("--from", dest="earlier", metavar="DIR", help="where an earlier run was moved")
    source.add_argument("--before", type=_time, metavar="TIME", help="the time of the launch to take back")
    return parser


def _time(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def _restore(args: argparse.Namespace) -> None:
    with changing(args.run) as folder:
        if args.earlier is None:
            kept: Path | None = restore_before(folder, args.before)
        elif (url := split_location(args.run)[0]) and args.earlier.startswith(f"{url}/"):
            kept = restore_from(folder, folder / args.earlier.removeprefix(f"{url}/"))
        else:
            kept = restore_from(folder, local_path(args.earlier, "An earlier run outside the run's URL").resolve())
    _show(f"Restored the run in {folder}." + (f" What was there is now in {kept}." if kept else ""))


def _show(text: str) -> None:
    print(encodable(as_shown(text), sys.stdout))


def _report(args: argparse.Namespace) -> None:
    runs = [read_run(folder) for folder in args.runs]
    if args.html:
        page = render(runs, whole_page=True)
        path = local_path(args.html, "--html")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="backslashreplace")
    _show(as_json(runs) if args.json else as_text(runs))


def _replay(args: argparse.Namespace) -> None:
    history = History.read(args.run)
    if args.to == "jsonl" and args.out is None:
        raise ValueError("A copy of the run needs a folder of its own: give --out.")
    tracker = _destination(args, history)
    with changing(args.out or (args.run if history.bucket else history.path.parent)) as folder:
        if args.to == "tensorboard" and args.out is None:  # Beside other event files, every point would show twice.
            folders = itertools.chain([folder], (folder / f"replay-{number}" for number in itertools.count(1)))
            folder = next(candidate for candidate in folders if not any(candidate.glob("*tfevents*")))
        elif tracker.stores_run and any(folder.glob("metrics*.jsonl" if args.to == "jsonl" else "*tfevents*")):
            held = "a run" if args.to == "jsonl" else "event files"
            raise ValueError(f"{folder} already holds {held}, beside which every point would show twice.")
        folder.mkdir(parents=True, exist_ok=True)
        replay(history, tracker, folder, args.id if args.to == "wandb" else None)
    if args.to == "tensorboard":
        logdir = shlex.quote(as_shown(str(folder)))
        _show(f"Wrote {len(history.lines):,} records. To see them: tensorboard --logdir {logdir}")
    else:
        _show(f"Sent {len(history.lines):,} records to {'W&B' if args.to == 'wandb' else args.to}.")


def _destination(args: argparse.Namespace, history: History) -> BaseTracker:
    if args.to == "wandb":
        return WandbTracker(args.project, entity=args.entity, group=args.group, name=args.name, mode=args.mode)
    if args.to == "mlflow":
        return MLflowTracker(args.project, tracking_uri=args.uri, run_id=args.id, name=args.name)
    if args.to == "clearml":  # This process is ours, so here a task may take over its signals.
        name = args.name or history.name or history.path.parent.name
        quiet = dict.fromkeys(
            ["auto_connect_arg_parser", "auto_connect_frameworks", "auto_resource_monitoring", "auto_connect_streams"],
            False,
        )
        import_extra("clearml", "clearml").Task.init(
            args.project or "ignite-trackers", name, reuse_last_task_id=False, **quiet
        )
    trackers = make_trackers(args.to)
    if not trackers:
        raise ValueError("--to needs a tracker, such as tensorboard.")
    return trackers[0]


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.simplefilter("default", TrackerWarning)
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            args.command(args)
        except BrokenPipeError:  # As with `| head`.
            return 1
        except (OSError, ValueError, ModuleNotFoundError) as error:
            _say("error", error)
            return 1
    return 0


def _say(kind: str, message: object) -> None:
    print(f"ignite-trackers: {kind}: {printable(as_shown(str(message)))}", file=sys.stderr)
