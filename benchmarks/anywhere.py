"""`record_metric` outside a tracked engine, as in a library that leaves it in."""

import timeit

import torch

from ignite_trackers import record_metric


def main():
    value = torch.ones(())
    seconds = min(timeit.repeat(lambda: record_metric("a", value), number=20_000, repeat=7)) / 20_000
    print(f"\n{__doc__} {seconds * 1e6:.2f} µs")
