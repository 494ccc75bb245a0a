"""A test module's own `server`, with one of the test models loaded."""

import pytest

from .server import load


@pytest.fixture
def tiny(server):
    yield from load(server, "sd1")


@pytest.fixture
def wide(server):
    yield from load(server, "wide")


@pytest.fixture
def slim(server):
    yield from load(server, "slim")
