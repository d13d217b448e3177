import functools

import pytest
import torch

from ignite_trackers import TrackerError
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.writer.pending import PendingRecord
from tests.support.engines import our_warnings


def record_of(values, **options):
    pending = PendingRecord(1, ErrorReporter(**options))
    pending.add("", values)
    pending.seal()
    return pending.to_record()


def containing_itself(container):
    if isinstance(container, dict):
        container.update(a=container, b=container)
    else:
        container += [container, container]
    return container


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: containing_itself({}), "contains itself"),
        (lambda: containing_itself([]), "contains itself"),
        (lambda: functools.reduce(lambda inner, _: {"a": inner}, range(5000), 1), "32 levels"),
        (lambda: functools.reduce(lambda inner, _: {"a": inner, "b": inner}, range(30), {}), "100,000 keys"),
        (lambda: dict.fromkeys(range(100_001), 1), "100,000 keys"),
        (lambda: {"k" * 1001: 1}, "1,000 characters"),
        (lambda: torch.zeros(1).expand(2**30), "limit for one value"),
        (lambda: "x" * 10_000_001, "limit is 10,000,000"),
        (lambda: 10**400, "type int"),
    ],
)
def test_input_past_a_limit_is_refused_and_the_rest_stays(make, reason):
    with our_warnings() as warned:
        record = record_of({"before": 1, "big": make(), "after": 2})
    assert record.scalars == {"before": 1, "after": 2}
    assert 1 <= len(warned) <= 2
    assert reason in warned[0]


def test_strict_raises():
    with pytest.raises(TrackerError, match="'bad' was not logged"):
        record_of({"bad": object()}, strict=True)


def test_a_function_stands_for_its_result():
    with our_warnings() as warned:
        record = record_of({"a": lambda: 1, "b": lambda: {"c": torch.tensor(2)}, "d": lambda: None, "e": lambda: 1 / 0})
    assert record.scalars == {"a": 1, "b/c": 2}
    assert warned == ["'e' was not logged: ZeroDivisionError: division by zero"]


@pytest.mark.parametrize(("size", "dtype"), [(4, torch.float32), (2**21, torch.bfloat16), (2**19, torch.int64)])
def test_values_are_as_they_were_when_logged(size, dtype):
    number, array = torch.tensor(1.0), torch.ones(2, size // 2, dtype=dtype)
    pending = PendingRecord(1, ErrorReporter())
    pending.add("", {"number": number, "array": array})
    pending.seal()
    number += 1
    array += 1
    assert pending.to_record().scalars == {"number": 1}
    assert pending.to_record().media["array"].bins.sum == size
