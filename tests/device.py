"""Where kernels are tested: in bf16 on a GPU, else in float16 in Triton's interpreter, which gets bf16 wrong."""

import copy
import os

import torch
from torch.utils._pytree import tree_map_only

from instanter.hardware import detect_arch
from instanter.kernels.target import Target
from instanter.ops import settle

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float16)

if os.environ.get("TRITON_INTERPRET") == "1":
    from triton.runtime import interpreter

    # The interpreter holds a scalar as an array of one element, which NumPy 2.4 no longer accepts as a loop bound.
    _patch_tensor = interpreter._patch_lang_tensor

    def _patch_tensor_with_index(tensor, scope):
        _patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = _patch_tensor_with_index


def target():
    return Target.of(detect_arch()) if GPU else Target("sm90", Target.of("sm90").shared_memory, chained=False)


def relative_error(result, exact):
    assert result.shape == exact.shape
    return ((result.double() - exact.double()).norm() / exact.double().norm()).item()


def assert_as_accurate_as_plain(result, op, args, keywords):
    """The rule for every implementation: against float32, at most twice the error of the op itself."""
    wide_args, wide_keywords = tree_map_only(
        torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, keywords)
    )
    exact = copy.deepcopy(op).float()(*wide_args, **wide_keywords)
    assert relative_error(settle(result), exact) <= 2 * relative_error(op(*args, **keywords), exact)
