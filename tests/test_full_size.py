"""Full-size random checkpoints under the real tensor names, with real statistics and frames, through the command."""

import gc
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from instanter.hardware import detect_arch
from instanter.runtime.inspection import kernel_plan
from instanter.runtime.loading import load_policy
from instanter.runtime.opening import open_pipeline
from tests.fullsize import write_checkpoint
from tests.golden import ROOT

LIBERO = "physical-intelligence/libero"
TOKENIZER = ROOT / "pi05-openpi-aloha" / "tokenizer"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shapes", "recipe", "statistics", "asset_id"),
    [
        ("lerobot_pi05", "pi05_libero", "pi05_libero", LIBERO),
        ("openpi_jax_pi05", "pi05_aloha", "aloha_agilex", "trossen"),
        ("openpi_jax_pi0_lora", "pi0_libero_low_mem_finetune", "pi0_libero", LIBERO),
    ],
    ids=["safetensors", "orbax", "lora"],
)
def test_run_errs_at_most_twice_as_much_as_plain_bf16(shapes, recipe, statistics, asset_id, reference_data, tmp_path):
    data, folder = reference_data / "policies", tmp_path / "checkpoint"
    statistics = data / "openpi-norm-stats" / statistics / "norm_stats.json"
    write_checkpoint(
        data / "shapes" / f"{shapes}.json", folder, device="cuda", norm_stats=statistics, asset_id=asset_id
    )
    _, pipeline = open_pipeline(folder, None, "torch", detect_arch(), {"recipe": recipe, "tokenizer": TOKENIZER})
    spec = pipeline.processor.spec
    assert all(row["tuned"] for row in kernel_plan(pipeline, detect_arch(), "bf16"))

    photographs = np.load(data / "observations/vlm_backbones/paligemma/images.npy").reshape(-1, 3, 224, 224)
    frames = np.round((photographs.transpose(0, 2, 3, 1) + 1) * 127.5).astype(np.uint8)
    images = dict(zip(spec.cameras, frames, strict=False))
    state = np.round(json.loads(statistics.read_text())["norm_stats"]["state"]["mean"][: len(spec.state_names)], 3)
    command = [sys.executable, "-m", "instanter", "run", folder, "--recipe", recipe, "--tokenizer", TOKENIZER, "--json"]
    command += ["--prompt", "pick up the red cube", "--state", str(state.tolist()), "--seed", "1"]
    for name, frame in images.items():
        Image.fromarray(frame).save(tmp_path / f"{name}.png")
        command += ["--image", f"{name}={tmp_path / name}.png"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    tuned = np.array(json.loads(result.stdout)["actions"])

    def by_plain_pytorch(precision):
        gc.collect()
        torch.cuda.empty_cache()
        policy = load_policy(pipeline, detect_arch(), precision, plain=True)
        return policy.predict(images, "pick up the red cube", state, seed=1)

    exact, plain = by_plain_pytorch("float32"), by_plain_pytorch("bf16")
    ours, theirs = (np.sqrt(np.mean((each - exact) ** 2)) for each in (tuned, plain))
    print(shapes, "RMS", ours, theirs, "worst", np.abs(tuned - exact).max(), np.abs(plain - exact).max())
    assert exact.std(0).min() > 0
    assert ours <= 2 * theirs
