import json

import pytest

from instanter.cli import main
from tests.golden import ROOT

CASE = ROOT / "pi05-openpi-aloha"


def bench(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["bench", "--hardware", "cpu", "--calls", "2", *map(str, arguments)])
    return stop.value.code, capsys.readouterr()


@pytest.mark.parametrize(("config", "tokens"), [("pi05", 61), ("pi05", 16), ("pi0", 33)])
def test_generated_weights_at_the_shape_asked_for(capsys, config, tokens):
    _, printed = bench(capsys, "--config", config, "--views", 1, "--tokens", tokens, "--chunk", 4, "--json")
    report = json.loads(printed.out)
    assert (report["config"], report["views"], report["tokens"], report["chunk"]) == (config, 1, tokens, 4)
    assert report["weights"] == "generated, reduced size"
    assert list(report["stages_ms"]) == ["vision", "prefix", "denoise"]


def test_a_checkpoint_as_a_table(capsys):
    options = ("--recipe", "pi05_aloha", "--tokenizer", CASE / "tokenizer", "--frame", "48x64")
    code, printed = bench(capsys, CASE / "checkpoint", *options)
    assert not code
    assert "3 views of 48x64" in printed.out and "p99" in printed.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--frame", "big"], "HEIGHTxWIDTH"),
        (["--recipe", "pi05_aloha"], "need a checkpoint"),
        ([CASE / "checkpoint", "--views", 2], "has its own"),
        (["--config", "groot"], "give a checkpoint"),
        (["--tune"], "on a GPU have kernels to tune"),
    ],
)
def test_flags_that_do_not_apply_are_refused(capsys, arguments, message):
    code, printed = bench(capsys, *arguments)
    assert code == 2 and message in printed.err
