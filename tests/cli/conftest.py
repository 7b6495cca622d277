from typing import NamedTuple

import pytest

from instanter.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs `instanter` in this process."""

    def cli(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return cli


@pytest.fixture
def cases(pytestconfig):
    return pytestconfig.rootpath / "tests" / "cases"
