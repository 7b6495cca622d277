import subprocess
import sys
from importlib.metadata import version

import pytest
import typer

from instanter.cli import app

COMMANDS = [command.callback.__name__ for command in app.registered_commands]


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import instanter, instanter.hardware, instanter.registry"],
        ["-m", "instanter", "--help"],
        ["-m", "instanter", "run", "--help"],
    ],
    ids=" ".join,
)
def test_import_and_help_load_no_torch(arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "instanter" in packages
    assert not packages & {"torch", "triton"}


def test_version(cli):
    assert cli("--version") == (0, f"instanter {version('instanter')}\n", "")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_a_section_in_the_manual(cli, pytestconfig, command):
    status, out, _ = cli(command, "--help")
    assert status == 0 and f"instanter {command}" in out
    assert f"## {command}\n" in (pytestconfig.rootpath / "docs" / "commands.md").read_text()


@pytest.mark.parametrize("command", COMMANDS)
def test_no_placeholder_spells_its_flag(command):
    """Typer 0.27 would rename the flag after it, in capitals."""
    flags = [each for each in typer.main.get_command(app).commands[command].params if each.param_type_name == "option"]
    assert [flag.name for flag in flags if (flag.metavar or "").lower() == flag.name] == []


@pytest.mark.parametrize("command", ["run", "inspect"])
def test_error_is_one_message_on_stderr(cli, tmp_path, command):
    status, out, err = cli(command, tmp_path / "[absent]", "--hardware", "cpu", "--json")
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and "[absent]" in err and "Traceback" not in err
