import time


class Clock:
    """Stands in for the monotonic clock, so that tests of timing are exact and take no time."""

    def __init__(self, monkeypatch):
        self.now = 1000.0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def spend(self, seconds):
        self.now += seconds

    def loader(self, seconds, batches):
        """A loader with no length that takes `seconds` for each batch."""
        clock = self

        class Loader:
            def __iter__(self):
                for batch in batches:
                    clock.spend(seconds)
                    yield batch

        return Loader()
