"""The README's table of models against what each one does."""

from contextlib import suppress

import pytest

import instanter
from instanter import InputError, InstanterError, LanguageModel, Policy, registry
from instanter.export.gguf.exporting import _OPENERS
from instanter.export.subjects import subject_of
from instanter.hardware import ARCHS
from instanter.runtime.opening import find_model
from instanter.serve.groot.modalities import check_is_groot
from tests import language
from tests.golden import ROOT, load_options
from tests.manual.snippets import quoted, rows
from tests.manual.stand_ins import chat
from tests.models.cosmos3.folders import write_folder

TABLE = {quoted(row[1])[0]: row for row in rows("README.md", "Models")}
SMALL = {
    "pi05": "pi05-lerobot-so101",
    "pi0": "pi0-lerobot-relative",
    "pi0fast": "pi0fast-lerobot-relative",
    "groot": "groot-n16-so100",
    "groot_n17": "groot-n17-so100",
    "cosmos_policy": "cosmos-policy-libero",
    "motus": "motus-robotwin",
    "wan22_ti2v_5b": "wan22-official-layout",
    "llama": chat(language.write_llama),
    "qwen3_vl": chat(language.write_qwen3_vl),
    "qwen3_5_moe": chat(language.write_qwen3_5_moe),
    "cosmos3_video": write_folder,
}


def works(call, *arguments, **keywords):
    with suppress(InstanterError):
        call(*arguments, **keywords)
        return True
    return False


def takes(precision, folder, options):
    try:
        instanter.load_model(folder, hardware="cpu", precision=precision, **options)
    except InputError as error:
        return "needs a calibration" in str(error)
    return True


def test_it_has_every_model():
    assert set(TABLE) == {key.config for key, target in registry._targets.items() if target.startswith("instanter.")}


@pytest.mark.parametrize("config", TABLE)
def test_a_row(config, tmp_path):
    name, _, precisions, timed, jax, served, exported = TABLE[config]
    if isinstance(small := SMALL[config], str):
        folder, options = ROOT / small / "checkpoint", load_options(ROOT / small)
    else:
        small(folder := tmp_path / "checkpoint")
        options = {}
    found, model = find_model(folder, None, "torch", "cpu"), instanter.load_model(folder, hardware="cpu", **options)
    assert found.config == config and all(works(registry.resolve_pipeline_class, config, "torch", x) for x in ARCHS)
    assert [each for each in ("bf16", "fp8", "nvfp4") if takes(each, folder, options)] == ["bf16", *quoted(precisions)]
    assert (timed == "H100") == any(row[0].split(",")[0] == name.split(",")[0] for row in rows("README.md", "Speed"))
    assert (jax == "yes") == works(registry.resolve_pipeline_class, config, "jax", "cpu")
    if isinstance(model, Policy):
        assert served == "openpi" + ", GR00T" * works(check_is_groot, model.spec)
    else:
        assert served == "OpenAI" * isinstance(model, LanguageModel)
    assert exported == "TVM, ONNX, " * works(subject_of, found, options, "onnx") + "GGUF" * (found.holds in _OPENERS)
