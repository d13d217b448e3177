import warnings
from contextlib import contextmanager

from ignite.engine import Engine

from ignite_trackers import TrackerWarning


def echo():
    """An engine whose output is its batch."""
    return Engine(lambda engine, batch: batch)


@contextmanager
def our_warnings():
    """Gives a list that holds the text of each of our warnings once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is TrackerWarning]
