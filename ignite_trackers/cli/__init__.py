"""The `ignite-trackers` command."""

import warnings
from collections.abc import Sequence

from ignite_trackers.cli.arguments import make_parser
from ignite_trackers.cli.commands import say
from ignite_trackers.core.errors import TrackerWarning


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.simplefilter("default", TrackerWarning)
        warnings.showwarning = lambda message, *_, **__: say("warning", message)
        try:
            args.command(args)
        except BrokenPipeError:  # As with `| head`.
            return 1
        except (OSError, ValueError, KeyError, ModuleNotFoundError) as error:
            say("error", error.args[0] if isinstance(error, KeyError) else error)
            return 1
    return 0
