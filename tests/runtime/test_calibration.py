import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from instanter import CheckpointError, InputError
from instanter.runtime import calibration as files
from instanter.runtime.calibration import Calibration, destination, read_calibration, write_calibration

SAMPLE = Calibration("ab12", 7, 10, ("top",), {"a.up": np.float32([1, 0, 2.5]), "a.down": np.float32([4])})


@pytest.fixture
def path(tmp_path):
    write_calibration(SAMPLE, tmp_path / "file")
    return tmp_path / "file"


def test_it_reads_back(path):
    found = read_calibration(path)
    assert (found.fingerprint, found.observations, found.steps, found.cameras) == ("ab12", 7, 10, ("top",))
    np.testing.assert_equal(found.magnitudes, SAMPLE.magnitudes)


def test_any_flipped_bit_or_lost_tail_is_refused(path):
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in flipped + [whole[:length] for length in range(0, len(whole), 7)]:
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError):
            read_calibration(path)


def test_a_newer_version_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "VERSION", 2)
        write_calibration(SAMPLE, path)
    with pytest.raises(CheckpointError, match="format version 2, and this Instanter reads version 1"):
        read_calibration(path)


def test_weights_are_neither_read_as_a_calibration_nor_overwritten(path, tmp_path):
    save_file({"weight": np.ones(3)}, weights := tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="is not a calibration"):
        read_calibration(weights)
    with pytest.raises(InputError, match="exists and is not a calibration"):
        destination(weights)
    assert destination(path) == path


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        write_calibration(Calibration("other", 1, 1, (), SAMPLE.magnitudes), path)
    assert read_calibration(path).fingerprint == "ab12" and list(path.parent.iterdir()) == [path]
