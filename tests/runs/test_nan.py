"""A NaN stays in sight wherever runs are summed up."""

import csv
import io
import json
import math

import pytest

from ignite_trackers import read_runs
from ignite_trackers.cli import main
from tests.page.writing import write


@pytest.fixture
def sweep(tmp_path):
    """One of two seeds ends in a NaN, beside a seed with the best loss of all."""
    for rate, losses in {0.1: (0.1, math.nan), 0.01: (0.5, 0.7)}.items():
        for seed, loss in enumerate(losses):
            write(tmp_path / f"{rate}-{seed}", [{"val/loss": 1}, {"val/loss": loss}], config={"lr": rate, "seed": seed})
    return tmp_path


@pytest.mark.parametrize("at", ["last", "min", "max"])
def test_a_mean_over_seeds_keeps_it_and_gets_no_rank(sweep, capsys, at):
    assert main(["compare", str(sweep), "--over", "seed", "--at", at, "--json"]) == 0
    healthy, with_nan = json.loads(capsys.readouterr().out)
    assert (healthy["rank"], healthy["mean"]) == (1, pytest.approx(1 if at == "max" else 0.6))
    assert (with_nan["rank"], with_nan["mean"], with_nan["count"]) == (None, "NaN", 2)
    means = read_runs(sweep).summary("val/loss", over="seed", at=at)["mean"]
    assert means.isna().tolist() == [False, True]


@pytest.mark.parametrize("options", [[], ["--summary"]])
def test_an_export_has_it_and_no_empty_cell(sweep, capsys, options):
    assert main(["export", str(sweep), *options]) == 0
    *_, last = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (last["step"], last["val/loss"]) == ("2", "nan")
