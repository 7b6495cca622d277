"""GR00T and Pi0-FAST at the released sizes with random weights, and with the real processing of a test checkpoint."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from sentencepiece import SentencePieceProcessor

from instanter.bench.generated import generated_tokenizer, random_weights
from instanter.checkpoints.tokenizers import TokenizerSource
from instanter.models.groot.backbone import BackboneSource
from instanter.models.groot.config import N16, N17, GrootConfig
from instanter.models.groot.from_nvidia import setup_from_nvidia
from instanter.models.groot.model import Groot
from instanter.models.groot.processing import GrootProcessor
from instanter.models.network import Network
from instanter.models.pi.config import Backbone
from instanter.models.pi.options import read_setup
from instanter.models.pi_fast.config import FastConfig
from instanter.models.pi_fast.dialects import openpi_dialect
from instanter.models.pi_fast.model import PiFast
from instanter.models.pi_fast.processing import FastProcessor
from instanter.models.pipeline import Pipeline
from instanter.models.reply import Reply
from instanter.robots.fast.grammar import ActionGrammar
from instanter.robots.fast.source import UNIVERSAL_SIZE, ActionSource
from instanter.robots.recipe import load_recipe

CASES = Path(__file__).parents[1] / "tests" / "cases"
GROOTS = {"groot": (N16, "groot-n16-so100"), "groot_n17": (N17, "groot-n17-so100")}
PALIGEMMA = Backbone("pi0fast")


def shallow(model: str, depth: int) -> GrootConfig | Backbone:
    """The released sizes with so many blocks in each stack, which gives the same sites in less time."""
    sizes = GROOTS[model][0] if model in GROOTS else PALIGEMMA
    taps = {"taps": tuple(range(min(3, depth)))} if model == "groot_n17" else {}
    sizes = replace(
        sizes, vision=replace(sizes.vision, depth=depth, **taps), language=replace(sizes.language, depth=depth)
    )
    if model not in GROOTS:
        return sizes
    refiner = replace(sizes.refiner, depth=min(depth, sizes.refiner.depth))
    return replace(sizes, refiner=refiner, head=replace(sizes.head, sights=sizes.head.sights[: max(4, depth)]))


class _Generated(Pipeline):
    def weights(self, device: str) -> Iterator[tuple[str, torch.Tensor]]:
        with torch.device("meta"):
            model = self.build()
        return random_weights(model, device)


class GeneratedGroot(_Generated):
    """An SO-100 with `views` cameras. `sizes` replace the released ones."""

    def __init__(self, config: str, views: int = 1, letterbox: bool = False, sizes: GrootConfig | None = None) -> None:
        released, case = GROOTS[config]
        self.config, self.steps, self._sizes = config, 4, sizes or released
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for path in (CASES / case / "checkpoint").glob("*.json"):
                shutil.copy(path, folder)
            saved = json.loads((folder / "processor_config.json").read_text())
            video = saved["processor_kwargs"]["modality_configs"]["new_embodiment"]["video"]
            video["modality_keys"] = [f"camera_{index}" for index in range(views)]
            (folder / "processor_config.json").write_text(json.dumps(saved))
            setup = setup_from_nvidia(folder, json.loads((folder / "config.json").read_text()), None, letterbox)
        source = BackboneSource(CASES / case / "checkpoint", setup.backbone, CASES / case / "tokenizer")
        qwen = source.qwen_settings() if config == "groot_n17" else None
        # The processor checks the test checkpoint's backbone files against the sizes that it is given.
        vision = replace(released.vision, taps=(0, 1, 2)) if qwen else released.vision
        self.processor = GrootProcessor(setup, replace(self._sizes, vision=vision, vocabulary=384), source, qwen)
        self.processor.prepare()

    def build(self) -> Network:
        return Groot(self._sizes)


class GeneratedFast(_Generated):
    """openpi's LIBERO policy, constrained. It has as many action tokens as the universal tokenizer, each of one to
    three coefficients."""

    config = "pi0fast"

    def __init__(self, sizes: Backbone = PALIGEMMA) -> None:
        checkpoint, recipe = CASES / "pi0fast-openpi-libero" / "checkpoint", "pi0_fast_libero"
        setup = read_setup(checkpoint, sizes, recipe, None, None, None, None)
        dialect, text = openpi_dialect(load_recipe(recipe), setup.cameras.used), generated_tokenizer(spare=2400)
        pieces = ["".join(each) for length in (1, 2, 3) for each in product("abcdefghijklm", repeat=length)]
        vocabulary = {piece: index for index, piece in enumerate(pieces[:UNIVERSAL_SIZE])}
        with tempfile.TemporaryDirectory() as name:
            folder, actions = Path(name), Path(name) / "actions"
            actions.mkdir()
            (folder / "tokenizer.model").write_bytes(text)
            tokens = {"decoder": {"type": "ByteLevel"}, "model": {"vocab": vocabulary}}
            (actions / "tokenizer.json").write_text(json.dumps(tokens))
            (actions / "processor_config.json").write_text(json.dumps({"scale": 10, "min_token": -ord("g")}))
            source = TokenizerSource(folder, len(SentencePieceProcessor(model_proto=text)))
            self.processor = processor = FastProcessor(
                setup, dialect, sizes, source, ActionSource(folder, str(actions), True), constrained=True
            )
            processor.prepare()
        self.steps, reader, spec = dialect.budget - processor.forced, processor.reader, processor.spec
        self._sizes = FastConfig(
            sizes.vision, sizes.language, sizes.vocabulary, dialect.black, processor.forced, dialect.skipped
        )
        grammar = ActionGrammar(reader.actions.pieces, spec.horizon * len(spec.joint_names), self.steps)
        self._reply = Reply(self.steps, reader.ids, grammar)

    def build(self) -> Network:
        return PiFast(self._sizes, self._reply)
