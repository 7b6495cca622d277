"""Helpers for the tests that read weights: small checkpoints to edit, and the network run from one."""

import json
import shutil
from pathlib import Path

import numpy as np
import tensorstore as ts
import torch
from safetensors.torch import load, save_file

from instanter.checkpoints.orbax import Orbax
from instanter.models.pi.model import Pi
from instanter.models.pi.weights import PiWeights
from tests.fullsize import write_orbax_metadata

_CASES = Path(__file__).parent / "cases"
LEROBOT = _CASES / "pi05-lerobot-so101" / "checkpoint"
OPENPI_TORCH = _CASES / "pi05-openpi-torch-libero" / "checkpoint"
ORBAX = _CASES / "pi05-openpi-aloha" / "checkpoint"
ORBAX_LORA = _CASES / "pi0-openpi-libero-lora" / "checkpoint"
ADAPTER = _CASES / "lerobot-peft-adapter" / "checkpoint"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 7000000000\n"


def copy(folder, parent):
    return Path(shutil.copytree(folder, parent / "checkpoint"))


def edit_json(path, changes):
    """`changes` maps dotted paths to new values."""
    fields = json.loads(path.read_text())
    for field, value in changes.items():
        *parents, key = field.split(".")
        section = fields
        for parent in parents:
            section = section[parent]
        section[key] = value
    path.write_text(json.dumps(fields))


def edit_tensors(path, edit):
    """`edit` changes the dictionary of tensors in place, or returns a new one."""
    tensors = load(path.read_bytes())
    result = edit(tensors)
    save_file({name: x.clone() for name, x in (result if isinstance(result, dict) else tensors).items()}, path)


def read_orbax(checkpoint):
    store = Orbax(checkpoint / "params")
    for group in store.read([list(store.entries)]):
        return {name: array.whole("cpu") for name, array in group.items()}


def write_orbax(folder, tensors, *, zarr3=False, ocdbt=True, value=True, split=False):
    """With `split`, each array is two chunks along its last axis, as if it had been sharded over devices."""
    folder.mkdir(parents=True)
    context = ts.Context({"file_io_sync": False})
    store = {"driver": "file", "path": f"{folder}/"}
    store = ts.KvStore.open({"driver": "ocdbt", "base": store} if ocdbt else store, context=context).result()
    paths = [("params", *name.split("/"), *["value"] * value) for name in tensors]
    for path, tensor in zip(paths, tensors.values(), strict=True):
        dtype, shape = ts.dtype(str(tensor.dtype).removeprefix("torch.")), list(tensor.shape)
        chunk = [*shape[:-1], -(-shape[-1] // 2)] if split else shape
        if zarr3:
            sharding = {"chunk_shape": chunk, "codecs": [{"name": "bytes"}, {"name": "zstd"}]}
            metadata = {"codecs": [{"name": "sharding_indexed", "configuration": sharding}]}
        else:
            metadata = {"compressor": {"id": "zstd"}}
        array = ts.open(
            {"driver": "zarr3" if zarr3 else "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True},
            kvstore=store / f"{'.'.join(path)}/",
            create=True,
            shape=shape,
            dtype=dtype,
            chunk_layout=ts.ChunkLayout(write_chunk_shape=chunk),
        ).result()
        array.write(np.asarray(tensor.contiguous().view(torch.uint8)).view(dtype.numpy_dtype)).result()
    write_orbax_metadata(folder, paths, zarr3=zarr3)
    return folder


def parameters(folder, **options):
    return dict(PiWeights(folder, **options).tensors("cpu"))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@torch.no_grad()
def sample(weights, pixels, tokens, state, noise, steps=10):
    """Euler's method over the plain float32 network. `pixels` is [1, cameras, size, size, 3]."""
    model = Pi(weights.config, noise.shape[1])
    model.load_state_dict(dict(weights.tensors("cpu")))
    prefix = model.prefill(model.encode(pixels), tokens, torch.tensor([tokens.shape[1]]), state)
    for condition in model.schedule(1 - torch.arange(steps, dtype=torch.float64) / steps):
        noise = noise - model.step(prefix, noise, condition[None]) / steps
    return noise
