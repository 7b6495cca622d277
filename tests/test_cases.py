import numpy as np
import pytest

import instanter
from instanter.models.pi.pipeline import Pi0Pipeline, Pi05Pipeline
from tests.golden import CASES, calls, load_options, read_case

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@each_case
def test_actions_are_those_of_the_training_stack(case):
    policy = instanter.load_model(case / "checkpoint", hardware="cpu", **load_options(case))
    for arguments, expected in calls(case):
        actions = policy.predict(**arguments)
        assert (actions.shape, actions.dtype) == (expected.shape, np.float32)
        assert np.abs(actions - expected).max() <= read_case(case)["tolerance_exact_resize"]


@each_case
def test_token_ids_are_those_of_the_training_stack(case):
    pipeline = Pi05Pipeline if case.name.startswith("pi05") else Pi0Pipeline
    processor = pipeline(case / "checkpoint", **load_options(case)).processor
    for (arguments, _), call in zip(calls(case), read_case(case)["calls"], strict=True):
        observation = processor.encode(arguments["images"], arguments["prompt"], arguments["state"])
        assert observation.tokens.tolist() == call["token_ids"]
