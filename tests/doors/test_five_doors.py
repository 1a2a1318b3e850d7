"""A rule gives the reference's answer in training, the audit, the guard, a wrapped model and the command line."""

import pytest

from lightning_dfdl.serving.matching import Matching
from tests.doors.doors import disagreements


@pytest.mark.parametrize("seed", [*range(40), 9511, 9811])  # two draw at an edge in single precision
def test_every_door_agrees_with_the_reference(seed):
    assert not disagreements(seed)


def test_so_does_an_exported_file():
    assert not disagreements(0, exported=True)


def test_it_notices_a_door_that_reads_a_cell_in_its_own_way(monkeypatch):
    """Here the guard alone takes a missing value for one that meets no condition."""
    monkeypatch.setattr(Matching, "_gaps_of", lambda *_: [])
    assert {door for seed in range(6) for door in disagreements(seed)} == {"applying", "wrapping", "command_line"}
