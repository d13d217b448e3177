"""The test suite on other versions. It downloads several builds of torch, so it is not part of `make test`."""

import configparser

import nox

# With the lowest versions, pip can search for a very long time for others that fit.
nox.options.default_venv_backend = "uv"

PYTEST = ["pytest", "--numprocesses=4", "--dist=loadgroup", "--no-loadscope-reorder"]


def lowest_allowed():
    """Each lower bound of the metadata as an exact version."""
    setup = configparser.ConfigParser()
    setup.read("setup.cfg")
    bounds = setup["options"]["install_requires"] + setup["options.extras_require"]["all"]
    # The tests read W&B's runs with a newer client, and one of them runs the oldest.
    return [bound.replace(">=", "==") for bound in bounds.split() if not bound.startswith("wandb")]


@nox.session(python="3.13")
def newest(session):
    session.install("--constraint=constraints-dev.txt", ".[dev]")
    session.run(*PYTEST, *session.posargs)


@nox.session(python="3.10")
def oldest(session):
    # The server of a TensorBoard before 2.21 needs pkg_resources, which newer setuptools lacks.
    session.install(*lowest_allowed(), "setuptools<80", ".[dev]")
    session.run(*PYTEST, *session.posargs)
