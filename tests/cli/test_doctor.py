import json
import shutil
from importlib.metadata import version
from unittest import mock

import pytest
import torch

from instanter.errors import HardwareError


def examine(cli):
    status, out, _ = cli("doctor", "--json")
    report = json.loads(out)
    assert status == (0 if report["ok"] else 1)
    return report["ok"], {check["name"]: check for check in report["checks"]}


@pytest.fixture
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)


@pytest.fixture
def pretend_gpu(monkeypatch):
    def pretend_gpu(capability, selftest=lambda: None):
        monkeypatch.setattr("instanter.kernels.selftest.selftest", selftest)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Pretend GPU")
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (20e9, 24e9))

    return pretend_gpu


def test_machine_with_no_gpu_and_no_compiler_is_healthy(cli, no_gpu):
    ok, checks = examine(cli)
    assert ok and "--hardware cpu" in checks["CUDA"]["advice"]
    assert checks["C compiler"]["status"] == checks["self-test"]["status"] == "note"
    status, out, _ = cli("doctor")
    assert status == 0 and f"torch {version('torch')}," in out and "--hardware cpu" in out


@pytest.mark.parametrize(("cuda", "found"), [(None, "built without CUDA"), ("13.0", "CUDA_VISIBLE_DEVICES is ''")])
def test_driver_that_torch_cannot_use(cli, no_gpu, monkeypatch, cuda, found):
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ok, checks = examine(cli)
    assert not ok and found in checks["CUDA"]["found"]


def test_unknown_gpu(cli, pretend_gpu):
    pretend_gpu((7, 5))
    ok, checks = examine(cli)
    assert not ok and "7.5" in checks["GPU"]["found"] and "not run" in checks["self-test"]["found"]


def test_a_cudnn_that_torch_refuses_is_reported_with_the_other_checks(cli, pretend_gpu, monkeypatch):
    pretend_gpu((7, 0))
    monkeypatch.setattr(torch.backends.cudnn, "version", mock.Mock(side_effect=RuntimeError("too new for this GPU")))
    ok, checks = examine(cli)
    assert not ok and checks["CUDA"]["status"] == "problem" and "too new for this GPU" in checks["CUDA"]["found"]
    assert "7.0" in checks["GPU"]["found"]


def test_what_a_gpu_needs_is_a_problem_when_missing(cli, pretend_gpu, monkeypatch, tmp_path):
    def selftest():
        raise HardwareError("ptxas does not know sm_110a")

    pretend_gpu((11, 0), selftest)
    (tmp_path / "file").touch()
    monkeypatch.setenv("CC", "absent-cc")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    ok, checks = examine(cli)
    problems = {name for name, check in checks.items() if check["status"] == "problem" and check["advice"]}
    assert not ok and problems >= {"Triton", "C compiler", "kernel cache", "self-test"}
    assert checks["GPU"]["found"] == "Pretend GPU (thor), 20.0 of 24.0 GB free"
    assert "sm_110a" in checks["self-test"]["found"] and "PTXAS" in checks["self-test"]["advice"]


def test_tokenizer_in_a_cache(cli, no_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENPI_DATA_HOME", str(tmp_path))
    assert "--tokenizer" in examine(cli)[1]["tokenizer"]["advice"]
    path = tmp_path / "big_vision" / "paligemma_tokenizer.model"
    path.parent.mkdir()
    path.touch()
    assert examine(cli)[1]["tokenizer"]["found"] == str(path)


@pytest.mark.gpu
def test_real_gpu_is_healthy(cli):
    ok, checks = examine(cli)
    assert ok and checks["self-test"]["status"] == "ok"


def test_attention_back_ends_say_why_not(cli, no_gpu):
    _, checks = examine(cli)
    assert checks["attention: reference"]["found"] == "takes dense attention and neighbourhoods"
    assert checks["attention: sdpa"]["found"] == "takes dense attention; it has no neighbourhoods"
    assert checks["attention: natten"]["status"] == "note" and "CUDA" in checks["attention: natten"]["found"]
