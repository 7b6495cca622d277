import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from instanter.errors import CheckpointError
from instanter.models.pi.weights import PiWeights, detect_variant
from tests.weights import ADAPTER, LEROBOT, ORBAX, assert_same, copy, edit_json, edit_tensors, parameters, sample

ACTION_IN = "base_model.model.model.action_in_proj"


@pytest.fixture
def folder(tmp_path):
    folder = copy(ADAPTER, tmp_path)
    edit_json(folder / "adapter_config.json", {"base_model_name_or_path": str(LEROBOT)})
    return folder


def test_the_merged_network_acts_as_lerobot_does_unmerged(folder):
    random = np.random.RandomState(0)
    pixels = torch.tensor(random.uniform(-1, 1, (1, 2, 224, 224, 3))).float()
    inputs = pixels, torch.tensor(random.randint(3, 400, (1, 9))), None, torch.tensor(random.randn(1, 50, 32)).float()
    expected = torch.from_numpy(np.load(ADAPTER.parent / "actions.npy"))
    torch.testing.assert_close(sample(PiWeights(folder), *inputs), expected, rtol=0, atol=5e-5)
    assert (sample(PiWeights(LEROBOT), *inputs) - expected).abs().max() > 0.1
    assert detect_variant(folder) == "pi05"
    assert PiWeights(folder).describe()["adapters_merged"] == 13


def test_plain_lora_scales_by_alpha_over_rank(folder):
    edit_json(folder / "adapter_config.json", {"use_rslora": False})
    stored = load_file(folder / "adapter_model.safetensors")
    update = 3 / 2 * stored[f"{ACTION_IN}.lora_B.weight"] @ stored[f"{ACTION_IN}.lora_A.weight"]
    torch.testing.assert_close(parameters(folder)["action_in.weight"], parameters(LEROBOT)["action_in.weight"] + update)


def test_a_trained_bias_replaces_the_bases(folder):
    edit_json(folder / "adapter_config.json", {"bias": "lora_only"})
    bias = {f"{ACTION_IN}.base_layer.bias": torch.arange(32.0)}
    edit_tensors(folder / "adapter_model.safetensors", lambda tensors: tensors | bias)
    assert_same(parameters(folder)["action_in.bias"], torch.arange(32.0))


def test_a_base_that_has_moved_is_given_by_option(folder, tmp_path):
    expected = parameters(folder)
    edit_json(folder / "adapter_config.json", {"base_model_name_or_path": str(tmp_path / "gone")})
    assert detect_variant(folder) == "pi05"
    with pytest.raises(CheckpointError, match=r"names the base checkpoint .*gone.*option `base`"):
        PiWeights(folder)
    assert_same(parameters(folder, base=LEROBOT / "model.safetensors"), expected)


def test_an_adapter_with_no_policy_config_takes_its_bases(folder):
    (folder / "config.json").unlink()
    assert detect_variant(folder) == "pi05"
    assert PiWeights(folder).config == PiWeights(LEROBOT).config


@pytest.mark.parametrize(("base", "message"), [(ORBAX, "is an Orbax checkpoint"), (ADAPTER, "itself an adapter")])
def test_an_unfit_base_is_refused(folder, base, message):
    with pytest.raises(CheckpointError, match=message):
        PiWeights(folder, base=base)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("use_dora", True, "use_dora"),
        ("lora_bias", True, "lora_bias"),
        ("a_later_variant", {"on": 1}, "a_later_variant"),
        ("peft_type", "MISS", "`peft_type` is 'MISS'"),
        ("init_lora_weights", "pissa", "`init_lora_weights` is 'pissa'"),
        ("rank_pattern", {"(": 2}, "not a regular expression"),
        ("r", 4, r"lora_A.weight is \[2, .*expected \[4, "),
        ("target_modules", ["o_proj"], "missing: .*o_proj.lora_A"),
        ("base_model_name_or_path", None, "names no base"),
    ],
)
def test_a_config_that_is_not_implemented_or_not_true_is_refused(folder, field, value, message):
    edit_json(folder / "adapter_config.json", {field: value})
    with pytest.raises(CheckpointError, match=message):
        PiWeights(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(f"{ACTION_IN}.lora_B.weight"), f"missing: {ACTION_IN}.lora_B.weight$"),
        (lambda tensors: {n: x for n, x in tensors.items() if ACTION_IN not in n}, f"missing: {ACTION_IN}.lora_A"),
        (
            lambda tensors: {n: x for n, x in tensors.items() if "out_proj" not in n},
            "missing: .*action_out_proj.weight",
        ),
        (lambda tensors: tensors | {f"{ACTION_IN}.lora_magnitude_vector": torch.ones(32)}, "unexpected: .*magnitude"),
        (lambda tensors: tensors | {f"{ACTION_IN}_2.lora_A.weight": torch.ones(2, 32)}, "unexpected: .*proj_2"),
        (lambda tensors: tensors.clear(), "holds no tensors"),
    ],
)
def test_a_wrong_adapter_tensor_is_named(folder, edit, message):
    edit_tensors(folder / "adapter_model.safetensors", edit)
    with pytest.raises(CheckpointError, match=message):
        PiWeights(folder)


def test_a_pickled_adapter_is_refused(folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="pickle"):
        PiWeights(folder)


def test_an_adapter_beside_whole_weights_needs_the_config_to_choose(folder):
    expected = parameters(folder)
    shutil.copy(LEROBOT / "model.safetensors", folder)
    assert_same(parameters(folder), expected)
    edit_json(folder / "config.json", {"use_peft": False})
    with pytest.raises(CheckpointError, match="both whole weights and a PEFT adapter"):
        PiWeights(folder)
