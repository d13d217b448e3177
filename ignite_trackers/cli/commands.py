"""What each subcommand does.

Each imports what only it needs, since importing everything would take longer than `ls` itself.
"""

import argparse
import contextlib
import itertools
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from ignite_trackers.core.directions import Directions
from ignite_trackers.core.errors import announce, as_shown, describe
from ignite_trackers.core.formatting import printable
from ignite_trackers.core.keys import chosen_keys
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.report import listing
from ignite_trackers.report.terminal import show
from ignite_trackers.runs.discovery import read_each
from ignite_trackers.runs.reader import read_history
from ignite_trackers.runs.urls import changing
from ignite_trackers.storage.bucket import local_path, split_location
from ignite_trackers.storage.history import History

if TYPE_CHECKING:
    from ignite_trackers.report.page.overview import Options
    from ignite_trackers.report.runs import Runs
    from ignite_trackers.trackers.base import BaseTracker


def ls(args: argparse.Namespace) -> None:
    runs, _ = read_each(args.runs, listing.read_end)
    names, key = listing.listed(runs, args.status, args.sort, args.reverse)
    if not names:
        announce(f"No run has the status {' or '.join(args.status)}. There are: {listing.count_of_statuses(runs)}.")
    elif args.key and not any(chosen_keys(run.last_values, args.key) for run in names):
        announce(f"No key matches {', '.join(args.key)}. A glob must fit the whole key, as '*accuracy' does.")
    if args.json:
        show(listing.list_as_json(names))
    elif names:
        show(listing.list_as_text(names, args.key, key))


def watch(args: argparse.Namespace) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        listing.watch(args.runs, args.key, args.interval, args.once)


def serve(args: argparse.Namespace) -> None:
    """The subcommand `show`."""
    from ignite_trackers.report.page.server import PageServer

    with contextlib.suppress(KeyboardInterrupt), PageServer(args.runs, args.host, args.port, _options(args)) as server:
        print(f"The page is at {server.url}  (Ctrl-C ends it)")
        if server.is_open_to_others:
            print("Whoever has this address can read the runs, and nothing is encrypted. An SSH tunnel is safer.")
        elif server.token not in server.url:
            print(f"Through a proxy, add ?token={server.token} to its address.")
        sys.stdout.flush()
        for notice in server.notices:
            say("warning", notice)
        if not args.no_browser:
            server.open_browser()
        while True:
            time.sleep(3600)


def report(args: argparse.Namespace) -> None:
    from ignite_trackers.report import printout
    from ignite_trackers.report.text import as_json

    runs = _read(args)
    _save_page(args, runs, _options(args))
    show(as_json(runs, _directions(args)) if args.json else printout.as_text(runs, _directions(args), args.each))
    _say_where_the_page_is(args)


def compare(args: argparse.Namespace) -> None:
    from ignite_trackers.report import ranking

    runs = _read(args)
    rows = ranking.rank(runs, args.by, args.over, args.at, _directions(args), args.unfinished, args.columns)
    view = ranking.view_of(rows[0]["key"], args.over, args.at, _directions(args), args.unfinished)
    _save_page(args, runs, _options(args, args.over, view))
    show(ranking.ranking_as_json(rows) if args.json else ranking.ranking_as_text(rows, args.over is not None))
    _say_where_the_page_is(args)


def write_table(args: argparse.Namespace) -> None:
    """The subcommand `export`."""
    from ignite_trackers.report import export

    if args.out and not args.out.lower().endswith((".csv", ".parquet")):
        raise ValueError(f"--out must end in .csv or .parquet, unlike {args.out}")
    runs = _read(args)
    rows = export.summary_rows(runs, args.key) if args.summary else export.curve_rows(runs, args.key)
    if args.out is None:
        export.write_csv(rows, sys.stdout)
    elif args.out.lower().endswith(".parquet"):
        export.write_parquet(rows, _output_file(args.out, "--out"))
    else:
        # Without the mark at its start, Excel doesn't take the file for UTF-8.
        with _output_file(args.out, "--out").open("w", encoding="utf-8-sig", newline="") as file:
            export.write_csv(rows, file)


def send(args: argparse.Namespace) -> None:
    """The subcommand `replay`."""
    from ignite_trackers.runs.replay import replay

    history = read_history(args.run)
    for remark in history.remarks:
        announce(remark)
    if args.to == "jsonl" and args.out is None:
        raise ValueError("A copy of the run needs a folder of its own: give --out.")
    tracker = _destination(args, history)
    with changing(args.out or (args.run if history.bucket else history.folder)) as folder:
        if args.to == "tensorboard" and args.out is None:  # Beside other event files, every point would show twice.
            folders = itertools.chain([folder], (folder / f"replay-{number}" for number in itertools.count(1)))
            folder = next(candidate for candidate in folders if not any(candidate.glob("*tfevents*")))
        elif tracker.stores_run and any(folder.glob("metrics*.jsonl" if args.to == "jsonl" else "*tfevents*")):
            held = "a run" if args.to == "jsonl" else "event files"
            raise ValueError(f"{folder} already holds {held}, beside which every point would show twice.")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            replay(history, tracker, folder, args.id if args.to == "wandb" else None)
        except Exception as error:  # Each service's client has errors of its own.
            raise OSError(f"The run couldn't be sent to {args.to}. {describe(error)}") from error
    if args.to == "tensorboard":
        logdir = shlex.quote(as_shown(str(folder)))
        show(f"Wrote {len(history.lines):,} records. To see them: tensorboard --logdir {logdir}")
    else:
        show(f"Sent {len(history.lines):,} records to {'W&B' if args.to == 'wandb' else args.to}.")


def restore(args: argparse.Namespace) -> None:
    from ignite_trackers.runs.restore import restore_before, restore_from

    with changing(args.run) as folder:
        if args.earlier is None:
            kept: Path | None = restore_before(folder, args.before)
        elif (url := split_location(args.run)[0]) and args.earlier.startswith(f"{url}/"):
            kept = restore_from(folder, folder / args.earlier.removeprefix(f"{url}/"))
        else:
            kept = restore_from(folder, local_path(args.earlier, "An earlier run outside the run's URL").resolve())
    show(f"Restored the run in {folder}." + (f" What was there is now in {kept}." if kept else ""))


def say(kind: str, message: object) -> None:
    print(f"ignite-trackers: {kind}: {printable(as_shown(str(message)))}", file=sys.stderr)


def _read(args: argparse.Namespace) -> "Runs":
    from ignite_trackers.report.runs import read_runs

    return read_runs(args.runs, with_hidden=args.with_hidden)


def _directions(args: argparse.Namespace) -> Directions:
    return Directions(tuple(args.lower), tuple(args.higher))


def _output_file(location: str, option: str) -> Path:
    path = local_path(location, option)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _options(args: argparse.Namespace, over: str | None = None, view: dict[str, object] | None = None) -> "Options":
    from ignite_trackers.report.page.overview import Options

    return Options(_directions(args), over or "seed", urlencode(view or {}), args.with_hidden, tuple(args.key))


def _save_page(args: argparse.Namespace, runs: "Runs", options: "Options") -> None:
    from ignite_trackers.report.page.saved import render

    if args.html:
        page = render(runs, runs.skipped, args.full, options)
        _output_file(args.html, "--html").write_text(page, encoding="utf-8", errors="backslashreplace")


def _say_where_the_page_is(args: argparse.Namespace) -> None:
    if args.html and not args.json:
        show(f"\nThe page is in {printable(args.html)}")


def _destination(args: argparse.Namespace, history: History) -> "BaseTracker":
    from ignite_trackers.trackers.mlflow.tracker import MLflowTracker
    from ignite_trackers.trackers.registry import make_trackers
    from ignite_trackers.trackers.wandb.tracker import WandbTracker

    if args.to == "wandb":
        return WandbTracker(args.project, entity=args.entity, group=args.group, name=args.name, mode=args.mode)
    if args.to == "mlflow":
        return MLflowTracker(args.project, tracking_uri=args.uri, run_id=args.id, name=args.name)
    if args.to == "clearml":  # This process is ours, so here a task may take over its signals.
        name = args.name or history.name or history.folder.name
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
