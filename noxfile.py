"""The test suite on other versions. It downloads several builds of torch, so it is not part of `make test`."""

import configparser

import nox

PYTEST = ["pytest", "--numprocesses=2", "--dist=loadgroup"]


def lowest_allowed():
    setup = configparser.ConfigParser()
    setup.read("setup.cfg")
    return [line.replace(">=", "==") for line in setup["options"]["install_requires"].split()]


@nox.session(python="3.13")
def newest(session):
    session.install("--constraint=constraints-dev.txt", ".[dev]")
    session.run(*PYTEST, *session.posargs)


@nox.session(python="3.10")
def oldest(session):
    large = [pin for pin in lowest_allowed() if pin.startswith(("torch", "pytorch-ignite", "tensorboard"))]
    # The server of a TensorBoard before 2.21 needs pkg_resources, which newer setuptools lacks.
    session.install(*large, "setuptools<80", ".[dev]")
    session.run(*PYTEST, *session.posargs)
