"""The subcommands and their options."""

import argparse
import math
from collections.abc import Callable
from datetime import datetime

from ignite_trackers import __version__
from ignite_trackers.cli import commands
from ignite_trackers.report import listing


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ignite-trackers", description="Work with the runs that ignite_trackers stored.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")

    sender = subcommands.add_parser("replay", help="send a run to another destination")
    sender.set_defaults(command=commands.send)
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

    def reading(name: str, command: Callable[[argparse.Namespace], None], help: str) -> argparse.ArgumentParser:
        reader = subcommands.add_parser(name, help=help)
        reader.set_defaults(command=command)
        reader.add_argument(
            "runs", metavar="RUN", nargs="*", default=["."], help="a run's folder or log, a parent, a glob or a URL"
        )
        if name in ("ls", "compare", "report"):
            reader.add_argument("--json", action="store_true", help="print JSON in place of text")
        if name not in ("ls", "watch"):
            reader.add_argument("--with-hidden", action="store_true", help="keep what restarts hide in others' logs")
        where = " in the page" if name in ("report", "compare") else ""
        reader.add_argument(
            "--key", action="append", default=[], metavar="GLOB", help=f"only these keys{where}; may be repeated"
        )
        if name in ("report", "compare"):
            reader.add_argument("--html", metavar="FILE", help="also save the page of `show` as one file")
            reader.add_argument("--full", action="store_true", help="keep every point and step of media in the page")
        if name in ("show", "report", "compare"):
            for better in ("lower", "higher"):
                reader.add_argument(
                    f"--{better}",
                    action="append",
                    default=[],
                    metavar="GLOB",
                    help=f"keys for which {better} is better",
                )
        return reader

    shower = reading("show", commands.serve, "serve a live page of runs, until Ctrl-C")
    shower.add_argument("--port", type=int, metavar="N", help="default: 6116, or the next that is free")
    shower.add_argument("--host", default="127.0.0.1", help="where to listen; any other than the default needs a token")
    shower.add_argument("--no-browser", action="store_true", help="only print the address")

    lister = reading("ls", commands.ls, "list runs with their status, progress, age and headline values")
    lister.add_argument("--sort", metavar="BY", help="name, status, step, age, or a key, whose best comes first")
    lister.add_argument("--reverse", action="store_true", help="turn the order round")
    lister.add_argument(
        "--status",
        action="extend",
        type=_statuses,
        default=[],
        help=f"only such runs: {', '.join(listing.STATUSES)}; several with commas",
    )

    watcher = reading("watch", commands.watch, "follow a run until it ends, or a sweep's folder until Ctrl-C")
    watcher.add_argument("--interval", type=_seconds, default=2.0, metavar="SECONDS", help="between looks (default: 2)")
    watcher.add_argument("--once", action="store_true", help="print one view and end")

    reporter = reading("report", commands.report, "print runs' status, findings, last and best values and time budget")
    reporter.add_argument("--each", action="store_true", help="print each run's details after the overview of several")

    comparer = reading("compare", commands.compare, "rank runs by a key, with the settings that differ")
    comparer.add_argument("--by", metavar="KEY", help="the key to rank by (default: the most telling score)")
    comparer.add_argument(
        "--columns",
        action="extend",
        type=_items,
        default=[],
        metavar="GLOB",
        help="the settings and keys to show; several with commas",
    )
    comparer.add_argument("--over", metavar="SETTING", help="take the mean over this setting, such as seed")
    comparer.add_argument("--at", choices=["last", "min", "max"], default="last", help="which value of each run")
    comparer.add_argument("--unfinished", action="store_true", help="also count runs that didn't finish")

    exporter = reading("export", commands.write_table, "write curves as CSV or Parquet")
    exporter.add_argument(
        "-o", "--out", metavar="FILE", help="ends in .csv or .parquet (default: CSV on standard output)"
    )
    exporter.add_argument("--summary", action="store_true", help="a row for each run, with settings and last values")

    restorer = subcommands.add_parser("restore", help="take back what a launch hid or moved, as its notice says")
    restorer.set_defaults(command=commands.restore)
    restorer.add_argument("run", metavar="RUN", help="the run's folder")
    source = restorer.add_mutually_exclusive_group(required=True)
    source.add_argument("--from", dest="earlier", metavar="DIR", help="where an earlier run was moved")
    source.add_argument("--before", type=_time, metavar="TIME", help="the time of the launch to take back")
    return parser


def _time(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _statuses(text: str) -> list[str]:
    statuses = _items(text.lower())
    for status in statuses:
        if status not in listing.STATUSES:
            raise argparse.ArgumentTypeError(f"{status!r} is no status. Choose among {', '.join(listing.STATUSES)}.")
    return statuses
