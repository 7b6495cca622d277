import pytest
import torch

from instanter.errors import CheckpointError
from instanter.models.pi.weights import PiWeights, detect_variant
from tests.weights import assert_same, copy, edit_json, edit_tensors, parameters, sample

transformers = pytest.importorskip("transformers")

IMAGE_TOKEN = 50


@pytest.fixture(scope="module")
def reference():
    """No size or constant is the released one, so that each must come from the files."""
    gemma = {"model_type": "gemma", "vocab_size": 50, "num_hidden_layers": 3, "head_dim": 8, "num_key_value_heads": 2}
    gemma |= {"num_attention_heads": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
    vision = {"model_type": "siglip_vision_model", "hidden_size": 24, "intermediate_size": 28, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 3, "patch_size": 5, "image_size": 15, "vision_use_head": False}
    config = transformers.PI0Config(
        vlm_config={
            "text_config": gemma | {"hidden_size": 40, "intermediate_size": 56},
            "vision_config": vision,
            "projection_dim": 40,
            "image_token_index": IMAGE_TOKEN,
        },
        dit_config=gemma | {"hidden_size": 20, "intermediate_size": 36},
        chunk_size=6,
        max_state_dim=7,
        max_action_dim=9,
        min_period=0.02,
        max_period=3.0,
    )
    torch.manual_seed(0)
    model = transformers.PI0ForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=parameter[0].numel() ** -0.5)
        else:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module")
def native(reference, tmp_path_factory):
    reference.save_pretrained(folder := tmp_path_factory.mktemp("native"), save_original_format=False)
    return folder


def test_the_network_acts_as_transformers_does(reference, native):
    torch.manual_seed(1)
    pixels, tokens = torch.rand(1, 2, 15, 15, 3) * 2 - 1, torch.randint(1, 50, (1, 5))
    state, noise = torch.randn(1, 7), torch.randn(1, 6, 9)
    ids = torch.cat([torch.full((1, 2 * 9), IMAGE_TOKEN), tokens], 1)
    present = torch.ones(1, 2, dtype=torch.bool)
    expected = reference.sample_actions(state, ids, pixels.permute(0, 1, 4, 2, 3), noise, torch.ones_like(ids), present)
    assert detect_variant(native) == "pi0"
    torch.testing.assert_close(sample(PiWeights(native), pixels, tokens, state, noise), expected, rtol=0, atol=2e-5)


def test_shards(reference, native, tmp_path):
    reference.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same(parameters(tmp_path), parameters(native))


def test_a_model_that_was_loaded_from_openpi_names_and_saved_again(native, tmp_path):
    def to_openpi(name):
        for old, new in (
            ("model.vlm.language_model.embed_tokens", "paligemma_with_expert.paligemma.lm_head"),
            ("model.dit.embed_tokens", "paligemma_with_expert.gemma_expert.lm_head"),
            ("model.vlm", "paligemma_with_expert.paligemma.model"),
            ("model.dit", "paligemma_with_expert.gemma_expert.model"),
            ("vision_tower", "vision_tower.vision_model"),
            ("embed_action_time.", ""),
        ):
            name = name.replace(old, new)
        return name

    folder = copy(native, tmp_path)
    edit_tensors(folder / "model.safetensors", lambda tensors: {to_openpi(name): x for name, x in tensors.items()})
    transformers.PI0ForConditionalGeneration.from_pretrained(folder).save_pretrained(tmp_path / "again")
    assert_same(parameters(folder), parameters(native))
    assert_same(parameters(tmp_path / "again"), parameters(native))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("dit_config.rms_norm_eps", 1e-5),
        ("dit_config.hidden_act", "silu"),
        ("dit_config.head_dim", 16),
        ("dit_config.rope_parameters.rope_type", "linear"),
        ("vlm_config.text_config.model_type", "gemma2"),
        ("vlm_config.text_config.num_hidden_layers", 4),
        ("vlm_config.vision_config.hidden_act", "gelu"),
        ("vlm_config.vision_config.layer_norm_eps", 1e-5),
        ("vlm_config.vision_config.num_hidden_layers", 3),
    ],
)
def test_a_config_of_another_network_is_refused(native, tmp_path, field, value):
    edit_json((folder := copy(native, tmp_path)) / "config.json", {field: value})
    with pytest.raises(CheckpointError, match=f"sets `{field}` to {value!r}"):
        PiWeights(folder)
