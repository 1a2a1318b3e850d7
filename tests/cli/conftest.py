import sys

import pytest

from lightning_dfdl.cli.main import main


@pytest.fixture
def dfdl(monkeypatch, capsys):
    """Run the command, check its status, and return all that it printed, singly spaced."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["dfdl", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed
        return " ".join((printed.out + printed.err).split())

    return call
