import pytest

from benchmarks.layers import MARKER, OTHER, Kernel, charges, owners_of


def test_a_kernel_belongs_to_the_marker_before_it():
    kernels = [Kernel(name, 0, 0) for name in ("cast", MARKER, MARKER, "sum", MARKER, "matmul", "rotate")]
    assert owners_of(kernels, ["qkv", "norms", "qkv"]) == [OTHER, "norms", "qkv", "qkv"]
    with pytest.raises(RuntimeError, match="lost a marker"):
        owners_of(kernels, ["qkv", "norms", "qkv", OTHER])


def test_overlapping_kernels_share_the_time_from_the_first_start_to_the_last_end():
    kernels = [Kernel("", *span) for span in ((10, 14), (11, 19), (12, 18), (21, 22))]
    assert charges(kernels, ["up", "down", "norms", "up"]) == {"up": 7, "down": 5, "norms": 0}
