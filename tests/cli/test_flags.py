import inspect

import pytest
import typer

import instanter
from instanter.cli.flags import Checkpoint, model_flags
from instanter.errors import InputError
from instanter.registry import resolve_pipeline_class


def parse(*arguments):
    app = typer.Typer()
    received = []

    @app.command()
    @model_flags
    def command(checkpoint: Checkpoint, *, flags):
        received.append(flags)

    app(["folder", *arguments], standalone_mode=False)
    return received.pop()


def test_defaults_are_left_to_the_library():
    assert parse() == {}


def test_flags_become_keywords():
    flags = parse("--hardware", "cpu", "--steps", "0", "--cameras", "front, wrist", "--cameras", "top")
    assert flags == {"hardware": "cpu", "steps": 0, "cameras": ["front", "wrist", "top"]}
    flags = parse("--float-range", "-1,1", "--lerobot-version", "0.4")
    assert flags == {"float_range": (-1, 1), "lerobot_version": "0.4"}


@pytest.mark.parametrize("owner", ["load_model", "pi0", "pi05"])
def test_every_keyword_has_a_flag(owner):
    function = instanter.load_model if owner == "load_model" else resolve_pipeline_class(owner, "torch", "cpu")
    parameters = inspect.signature(function).parameters.values()
    keywords = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    flags = set(inspect.signature(model_flags(lambda flags: None)).parameters)
    assert keywords and keywords - flags <= {"progress", "max_batch"}  # The second is a flag of `serve` alone.


@pytest.mark.parametrize(
    ("text", "value"),
    [("3", 3), ("-0.5", -0.5), ("false", False), ("False", False), ("[1, 2]", [1, 2]), ('"3"', "3"), ("a=b", "a=b")],
)
def test_option_is_json_or_text(text, value):
    flags = parse("--option", f"arm-gain={text}")
    assert flags == {"arm_gain": value} and type(flags["arm_gain"]) is type(value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--option", "gain"], "KEY=VALUE"),
        (["--option", "=1"], "KEY=VALUE"),
        (["--option", "gain=1", "--option", "gain=2"], "twice"),
        (["--steps", "5", "--option", "steps=6"], "twice"),
        (["--option", "checkpoint=other"], "twice"),
    ],
)
def test_unclear_option_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        parse(*arguments)
