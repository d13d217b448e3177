"""The `ignite-trackers` command."""

import argparse
import itertools
import shlex
import sys
import warnings
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from ignite_trackers.core.errors import TrackerWarning
from ignite_trackers.core.formatting import encodable, printable
from ignite_trackers.runs.history import History
from ignite_trackers.runs.page import render
from ignite_trackers.runs.replay import replay
from ignite_trackers.runs.report import as_json, as_text
from ignite_trackers.runs.restore import restore_before, restore_from
from ignite_trackers.runs.run import read_run
from ignite_trackers.trackers.tensorboard.tracker import TensorboardTracker
from ignite_trackers.trackers.wandb.tracker import WandbTracker


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ignite-trackers", description="Work with the runs that ignite_trackers stored.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    sender = commands.add_parser("replay", help="send a run to another destination")
    sender.set_defaults(command=_replay)
    sender.add_argument("run", metavar="RUN", help="the run's folder")
    sender.add_argument("--to", required=True, type=str.lower, choices=["wandb", "tensorboard"])
    sender.add_argument("--out", type=Path, metavar="DIR", help="where to write (default: the run's folder)")
    for option in ("project", "entity", "group", "name", "mode"):
        sender.add_argument(f"--{option}", help=f"W&B's {option}")
    sender.add_argument("--id", help="W&B's run id (default: a new one, so that no row is there twice)")

    reporter = commands.add_parser("report", help="print the findings, last and best values and time budget of runs")
    reporter.set_defaults(command=_report)
    reporter.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder")
    reporter.add_argument("--html", type=Path, metavar="FILE", help="also write one self-contained page")
    reporter.add_argument("--json", action="store_true", help="print JSON in place of text")

    restorer = commands.add_parser("restore", help="take back what a launch hid or moved, as its notice says")
    restorer.set_defaults(command=_restore)
    restorer.add_argument("run", type=Path, metavar="RUN", help="the run's folder")
    source = restorer.add_mutually_exclusive_group(required=True)
    source.add_argument("--from", dest="earlier", type=Path, metavar="DIR", help="where an earlier run was moved")
    source.add_argument("--before", type=_time, metavar="TIME", help="the time of the launch to take back")
    return parser


def _time(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def _restore(args: argparse.Namespace) -> None:
    folder = args.run.resolve()
    kept = restore_from(folder, args.earlier.resolve()) if args.earlier else restore_before(folder, args.before)
    _show(f"Restored the run in {folder}." + (f" What was there is now in {kept}." if kept else ""))


def _show(text: str) -> None:
    print(encodable(text, sys.stdout))


def _report(args: argparse.Namespace) -> None:
    runs = [read_run(folder) for folder in args.runs]
    if args.html:
        page = render(runs, whole_page=True)
        args.html.parent.mkdir(parents=True, exist_ok=True)
        args.html.write_text(page, encoding="utf-8", errors="backslashreplace")
    _show(as_json(runs) if args.json else as_text(runs))


def _replay(args: argparse.Namespace) -> None:
    history = History.read(args.run)
    folder = (args.out or history.path.parent).resolve()
    if args.to == "wandb":
        folder.mkdir(parents=True, exist_ok=True)
        tracker = WandbTracker(args.project, entity=args.entity, group=args.group, name=args.name, mode=args.mode)
        replay(history, tracker, folder, args.id)
        print(f"Sent {len(history.lines):,} records to W&B.")
        return
    if args.out is None:  # Beside event files that are already there, every point would show twice.
        folders = itertools.chain([folder], (folder / f"replay-{number}" for number in itertools.count(1)))
        folder = next(candidate for candidate in folders if not any(candidate.glob("*tfevents*")))
    elif any(folder.glob("*tfevents*")):
        raise ValueError(f"{folder} already holds event files, beside which every point would show twice.")
    replay(history, TensorboardTracker(), folder)
    print(f"Wrote {len(history.lines):,} records. To see them: tensorboard --logdir {shlex.quote(str(folder))}")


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
    print(f"ignite-trackers: {kind}: {printable(str(message))}", file=sys.stderr)
