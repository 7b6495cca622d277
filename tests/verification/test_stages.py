import numpy as np
import pytest
import torch

from instanter.ops.attend import Context
from instanter.verification.stages import _sketches, sketch, stage_errors


@pytest.mark.parametrize("changed", [np.s_[:, :], np.s_[:, 7], np.s_[123, 456]])
def test_a_sketch_keeps_the_size_of_an_error_wherever_it_lies(changed):
    exact = torch.randn(300, 512, generator=torch.Generator().manual_seed(0))
    fast = exact.clone()
    fast[changed] += 0.5
    errors = stage_errors([{"stage": sketch(fast)[None]}], [{"stage": sketch(exact)[None]}])
    assert errors["stage"] == pytest.approx(float((fast - exact).norm() / exact.norm()), rel=0.1)


def test_padding_in_a_context_is_not_compared():
    exact = torch.randn(1, 8, 1, 4)
    fast = exact.clone()
    fast[:, 5:] = torch.nan

    def error(length):
        first, second = ([{"prefix": _sketches([Context(x, x, torch.tensor([length]))])}] for x in (fast, exact))
        return stage_errors(first, second)["prefix"]

    assert (error(5), error(6)) == (0, np.inf)
