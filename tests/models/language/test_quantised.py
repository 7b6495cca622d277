"""Quantised checkpoints, against what the packages that wrote them make of them; and quantising at load."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from instanter.errors import CheckpointError, InputError
from instanter.models.language import parts
from instanter.models.language.parts import dequantise, quantise
from instanter.ops.matrix import Matrix, Storage, unpack
from tests.language import write_qwen3, write_qwen3_5_moe, write_qwen3_vl
from tests.models.language.opening import assert_close, loaded, logits, opened
from tests.weights import assert_same, edit_json, edit_tensors

FIXTURES = Path(__file__).parents[2] / "fixtures/quantised"
TOKENS = torch.arange(3, 64, 7)[None]
LARGE, EXPERTS = (
    ("qkv", "out", "up", "down"),
    ("experts.up", "experts.down", "experts.shared_up", "experts.shared_down"),
)
NVIDIAS_MIX = dict.fromkeys(("qkv", "mix", "out"), "fp8") | dict.fromkeys((*EXPERTS, "head"), "nvfp4")
STORAGES = {
    "modelopt-fp8": dict.fromkeys(LARGE, "fp8"),
    "modelopt-fp8-rows": dict.fromkeys(LARGE, "fp8"),
    "modelopt-fp8-blocks": {"qkv": "fp8", "out": "fp8", "up": "fp8 128x128", "down": "fp8 128x128"},
    "modelopt-nvfp4": dict.fromkeys(LARGE, "nvfp4"),
    "modelopt-mixed": NVIDIAS_MIX,
    "compressed-fp8": dict.fromkeys((*LARGE, "head"), "fp8"),
    "compressed-fp8-rows": dict.fromkeys((*LARGE, "head"), "fp8"),
    "compressed-fp8-blocks": dict.fromkeys(("qkv", "mix", "out", *EXPERTS), "fp8 32x16") | {"rates": "fp8 1x16"},
    "compressed-nvfp4": dict.fromkeys((*NVIDIAS_MIX, "rates"), "nvfp4"),
    "compressed-mixed": {"qkv": "fp8 1x32", "out": "nvfp4", "down": "fp8 24x32"},
}
GROUP = "quantization_config.config_groups.group_0"
DOWN = "model.layers.0.mlp.down_proj.weight"


def storages(network):
    """For each kind of quantised module, its storage, which is the same in every layer."""
    found = {
        (name.removesuffix(".matrix").rpartition("mixture.")[2], str(module.storage))
        for name, module in network.named_modules()
        if isinstance(module, Matrix) and module.storage.format != "dense"
    }
    kinds = {(name if name.startswith("experts") else name.rpartition(".")[2], storage) for name, storage in found}
    assert len(dict(kinds)) == len(kinds)
    return dict(kinds)


def plain_weights(network):
    """Its state as a dense network would hold it."""
    state = {name: x for name, x in network.state_dict().items() if not name.endswith(("blocks", "row_scales"))}
    for name, module in network.named_modules():
        if isinstance(module, Matrix):
            del state[f"{name}.values"]
            state[f"{name}.values".replace("matrix.values", "weight")] = module.unpacked(torch.float32)
    return state


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: Path(shutil.copytree(FIXTURES / name, tmp_path / name))


@pytest.mark.parametrize("name", STORAGES)
def test_a_fixture_equals_its_dequantised_model(name):
    pipeline, expected = opened(FIXTURES / name), torch.from_numpy(np.load(FIXTURES / name / "logits.npy"))
    packed, dense = loaded(pipeline), loaded(pipeline, "float32")
    assert (storages(packed), storages(dense)) == (STORAGES[name], {})
    assert_close(logits(packed, TOKENS), expected)
    assert_same(plain_weights(packed), dense.state_dict())
    rounded = {name: x.bfloat16().float() for name, x in dense.state_dict().items()}
    assert_same(loaded(pipeline, "bf16").state_dict(), rounded)
    assert json.loads(json.dumps(pipeline.describe()))["quantisation"].startswith(name.partition("-")[0])


def test_a_quantised_tower_is_dequantised():
    stored, at = load_file(FIXTURES / "compressed-fp8-rows/model.safetensors"), "model.visual.blocks.1.attn.qkv.weight"
    pipeline = opened(FIXTURES / "compressed-fp8-rows")
    assert_same(loaded(pipeline).vision.blocks[1].qkv.weight.data, stored[at].float() * stored[f"{at}_scale"].float())
    assert "dequantised at load" in pipeline.notices[0] and "vision.blocks.0.qkv" in pipeline.notices[0]


def test_notices_name_what_is_unused_or_dequantised():
    (notice,) = (pipeline := opened(FIXTURES / "modelopt-fp8")).notices
    assert "9 scales for activations and the key-value cache are unused" in notice
    assert "model.layers.*.self_attn.k_proj.k_scale" in pipeline.describe()["unused"]
    assert opened(FIXTURES / "compressed-mixed").notices[1].endswith(": blocks.0.up.")
    assert opened(FIXTURES / "modelopt-nvfp4").notices == ()


def test_modelopts_own_file_is_enough(copy_of):
    edit_json((folder := copy_of("modelopt-mixed")) / "config.json", {"quantization_config": None})
    assert storages(loaded(opened(folder))) == NVIDIAS_MIX
    (folder / "hf_quant_config.json").unlink()
    with pytest.raises(CheckpointError, match="no quantization_config"):
        opened(folder)


@pytest.mark.parametrize(
    ("stacked", "block", "heads"),
    [(True, (32, 16), "fp8 32x16"), (False, (16, 32), "fp8 16x32"), (True, (64, 32), "fp8 1x32"), (True, None, "fp8")],
)
def test_qwens_fp8_equals_what_transformers_makes_of_it(tmp_path, stacked, block, heads):
    """A block of 64 rows holds both a head's query and its gate."""
    write_qwen3_5_moe(plain := tmp_path / "plain", stacked=stacked, draft=True, shared_expert_intermediate_size=64)
    folder, config = shutil.copytree(plain, tmp_path / "fp8"), FineGrainedFP8Config(weight_block_size=block)
    tensors, owner = load_file(plain / "model.safetensors"), SimpleNamespace(quantization_config=config)
    large = {n: x for n, x in tensors.items() if "_proj" in n and "in_proj_a" not in n and "in_proj_b" not in n}
    quantised = Fp8Quantize(owner).convert(large)
    save_file(tensors | quantised, folder / "model.safetensors")
    edit_json(folder / "config.json", {"quantization_config": config.to_dict()})
    restored = Fp8Dequantize(owner).convert({name: [x] for name, x in quantised.items()})
    save_file(tensors | {name: restored[name][0] for name in large}, plain / "model.safetensors")

    network = loaded(opened(folder, speculate=True))
    assert_same(plain_weights(network), loaded(opened(plain, speculate=True)).state_dict())
    assert storages(network)["qkv"].startswith(heads) and set(EXPERTS) < storages(network).keys()


def test_stacked_nvfp4_experts_equal_separate_ones(copy_of):
    def stack(tensors):
        at = "model.language_model.layers.1.mlp.experts."
        for whole, names in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            for leaf, suffix in (
                ("weight", ""),
                ("weight_scale", "_weight_scale"),
                ("weight_scale_2", "_weight_scale_2"),
            ):
                each = [[tensors.pop(f"{at}{index}.{name}.{leaf}") for name in names] for index in range(4)]
                joined = [one[0] if leaf.endswith("2") else torch.cat(one) for one in each]
                tensors[at + whole + suffix] = torch.stack(joined)

    edit_tensors((folder := copy_of("modelopt-mixed")) / "model.safetensors", stack)
    assert_same(loaded(opened(folder)).state_dict(), loaded(opened(FIXTURES / "modelopt-mixed")).state_dict())


def test_experts_of_different_formats_are_dequantised(copy_of):
    name, expected = (
        "model.layers.0.mlp.experts.2.down_proj.weight",
        loaded(opened(FIXTURES / "compressed-nvfp4"), "float32"),
    )

    def unpack_one(tensors):
        kept = {key: x for key, x in tensors.items() if not key.startswith(name)}
        return kept | {name: expected.blocks[0].mixture.experts.down.values[2]}

    edit_tensors((folder := copy_of("compressed-nvfp4")) / "model.safetensors", unpack_one)
    assert_same(plain_weights(loaded(opened(folder), "nvfp4")), expected.state_dict())
    assert "blocks.0.mixture.experts.down" in opened(folder).notices[-1]


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        *(
            ("compressed-fp8", {"quantization_config": {"quant_method": method}}, f"quant_method is '{method}'")
            for method in ("gptq", "awq", "bitsandbytes", "mxfp4")
        ),
        ("compressed-fp8", {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt.*found 'e5m2'"),
        ("compressed-fp8", {"quantization_config": "fp8"}, "expected keys and values"),
        ("compressed-fp8", {"quantization_config.format": "pack-quantized"}, "found 'pack-quantized'"),
        ("compressed-fp8", {f"{GROUP}.weights.type": "int"}, "found 'int'"),
        ("compressed-fp8", {f"{GROUP}.weights.symmetric": False}, "zero points are not implemented"),
        ("compressed-fp8", {"quantization_config.transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        ("compressed-fp8", {"quantization_config.sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("compressed-fp8-blocks", {f"{GROUP}.weights.block_structure": [16, 32]}, r"blocks are \[\(16, 32\)\]"),
        ("compressed-mixed", {f"{GROUP}.weights.block_structure": [16, 32]}, "several blocks that would fit"),
        ("modelopt-nvfp4", {"quantization_config.quant_algo": "NVFP4_AWQ"}, "found 'NVFP4_AWQ'"),
        ("modelopt-nvfp4", {"quantization_config": {"quant_method": "fp8"}}, "both fp8 and modelopt"),
        ("modelopt-mixed", {"quantization_config.quantized_layers.lm_head.quant_algo": "MXFP8"}, "lm_head.*'MXFP8'"),
    ],
)
def test_another_scheme_is_refused(copy_of, name, fields, message):
    edit_json((folder := copy_of(name)) / "config.json", fields)
    with pytest.raises(CheckpointError, match=message):
        opened(folder)


def spoil(x, value):
    x = x.clone()
    (x if isinstance(value, float) else x.view(torch.uint8)).view(-1)[-1] = value
    return x


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("modelopt-fp8", f"{DOWN}_scale", None, "FP8 has one tensor of scales"),
        ("modelopt-fp8", DOWN, None, "missing: .*down_proj.weight\n.*unexpected: .*weight_scale"),
        ("modelopt-fp8", DOWN, lambda x: x.bfloat16(), "only matrices of float8_e4m3fn"),
        ("modelopt-fp8", DOWN, lambda x: x.view(torch.float8_e5m2), "only matrices of float8_e4m3fn"),
        ("modelopt-fp8", DOWN, lambda x: spoil(x, 127), "down_proj.weight .* hold NaN"),
        ("modelopt-fp8", DOWN, lambda x: spoil(x, 255), "hold NaN"),
        ("modelopt-fp8", f"{DOWN}_scale", lambda x: spoil(x, torch.nan), "hold NaN"),
        ("modelopt-fp8", f"{DOWN}_scale", lambda x: x.expand(48), "a scale for a matrix, a row or a block"),
        ("modelopt-fp8", f"{DOWN}_scale", lambda x: x.to(torch.uint8), "which are floats"),
        ("modelopt-fp8", f"{DOWN}_zero_point", lambda _: torch.zeros(1), "zero points"),
        ("modelopt-nvfp4", DOWN.replace("weight", "pre_quant_scale"), lambda _: torch.ones(48), "AWQ's scales"),
        ("modelopt-nvfp4", DOWN.replace("weight", "svdquant_lora_a"), lambda _: torch.ones(4), "unexpected"),
        ("modelopt-nvfp4", f"{DOWN}_scale_2", None, "one for the tensor"),
        ("modelopt-nvfp4", f"{DOWN}_scale_2", lambda x: x.expand(2), "one float for each matrix"),
        ("modelopt-nvfp4", f"{DOWN}_scale", lambda x: x.view(-1), "for each 16 columns"),
        ("modelopt-nvfp4", f"{DOWN}_scale", lambda x: spoil(x, 127), "hold NaN"),
        ("modelopt-nvfp4", f"{DOWN}_scale", lambda x: spoil(x, 130), "negative NVFP4 scale"),
        ("compressed-nvfp4", "lm_head.weight_global_scale", lambda x: 0 * x, "infinity"),
        ("compressed-nvfp4", "lm_head.weight", lambda _: torch.ones(320, 32), r"lm_head\.weight \(float32"),
    ],
)
def test_damaged_tensors_are_refused(copy_of, name, key, change, message):
    def edit(tensors):
        before = tensors.pop(key, None)
        return tensors | ({key: change(before).contiguous()} if change else {})

    edit_tensors((folder := copy_of(name)) / "model.safetensors", edit)
    with pytest.raises(CheckpointError, match=message):
        list(opened(folder).weights("auto", "cpu"))


@pytest.mark.parametrize(
    ("write", "precision", "expected", "error"),
    [
        (write_qwen3_vl, "fp8", dict.fromkeys(LARGE, "fp8"), 0.03),
        (write_qwen3_vl, "nvfp4", dict.fromkeys(LARGE, "nvfp4"), 0.11),
        (write_qwen3_5_moe, "fp8", dict.fromkeys(("qkv", "mix", "out", *EXPERTS), "fp8"), 0.03),
        (write_qwen3_5_moe, "nvfp4", NVIDIAS_MIX, 0.11),
    ],
)
def test_quantising_at_load_rounds_the_large_matrices_alone(tmp_path, write, precision, expected, error):
    write(tmp_path, dtype=torch.bfloat16)
    network, dense = loaded(opened(tmp_path), precision), loaded(opened(tmp_path)).state_dict()
    assert storages(network) == expected
    errors = {name: (x - dense[name]).norm() / dense[name].norm() for name, x in plain_weights(network).items()}
    assert max(errors.values()) < error
    assert not any(each for name, each in errors.items() if name.startswith("vision") or dense[name].ndim == 1)
    assert logits(network).isfinite().all()


def test_what_is_quantised_is_not_rounded_again():
    stored = loaded(opened(FIXTURES / "modelopt-mixed")).state_dict()
    for precision in ("fp8", "nvfp4"):
        assert_same(loaded(opened(FIXTURES / "modelopt-mixed"), precision).state_dict(), stored)
    for name, precision in (("modelopt-fp8", "nvfp4"), ("modelopt-nvfp4", "fp8")):
        with pytest.raises(InputError, match="already quantised"):
            opened(FIXTURES / name).build(precision, torch.float32)


def test_quantising_refuses_odd_widths_and_nan(tmp_path):
    write_qwen3(tmp_path, intermediate_size=40)
    with pytest.raises(InputError, match=r"blocks\.0\.down has 40"):
        opened(tmp_path).build("nvfp4", torch.float32)
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | {DOWN: spoil(tensors[DOWN], torch.nan)})
    with pytest.raises(CheckpointError, match=r"down_proj\.weight .* hold NaN"):
        list(opened(tmp_path).weights("fp8", "cpu"))


@pytest.mark.parametrize(
    "storage", [Storage("fp8"), Storage("fp8", (8, 32)), Storage("fp8", (5, 16)), Storage("nvfp4")]
)
def test_the_quantiser_takes_the_nearest_code_whatever_its_pieces(monkeypatch, storage):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(3, 20, 48, generator=generator) * torch.randn(3, 20, 1, generator=generator).mul(3).exp()
    weights[0, :8], weights[1, 0, :16] = 0, 0
    whole = quantise(weights, storage)
    monkeypatch.setattr(parts, "_PIECE", 200)
    assert_same(quantise(weights, storage).tensors(), whole.tensors())
    assert_same(whole.map(lambda each: each[1]).tensors(), quantise(weights[1], storage).tensors())
    assert_same(found := dequantise(whole, torch.float32), unpack(*whole))
    assert whole.is_finite() and (found[2].abs().max() / weights[2].abs().max() - 1).abs() < 1e-6

    matrix = Matrix(*weights.shape, storage=storage)
    matrix.load_state_dict(whole.tensors())
    monkeypatch.setattr("instanter.ops.matrix._UNPACKED", 300)
    assert torch.equal(matrix.unpacked(torch.float32), found)
    assert torch.equal(matrix.unpacked(torch.bfloat16, 2), found[2].bfloat16())

    codes = [17 * code for code in range(16)] if storage.format == "nvfp4" else {*range(255)} - {127}
    rivals = torch.stack([unpack(storage, torch.full_like(whole.values, code), *whole[2:]) for code in codes])
    assert ((found - weights).abs() <= (rivals - weights).abs().amin(0) + 1e-6 * weights.abs()).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), [("compressed-mixed", "auto"), ("compressed-nvfp4", "float32")])
def test_a_gpu_reads_the_same_weights(name, precision):
    found, expected = (loaded(opened(FIXTURES / name), precision, device).state_dict() for device in ("cuda", "cpu"))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "error"), [("fp8", 0.03), ("nvfp4", 0.11)])
def test_a_gpu_quantises_in_bounded_scratch(format, error):
    weights = torch.randn(1024, 2048).bfloat16().repeat(128, 1, 1)
    torch.cuda.reset_peak_memory_stats()
    found = quantise(weights, Storage(format), "cuda")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 600 << 20
    last = unpack(*found.map(lambda each: each[-1])).cpu()
    assert (last - weights[-1]).norm() < error * last.norm()
