import json
import shutil

import numpy as np
import pytest
import sentencepiece
import tokenizers

from instanter import CheckpointError, InstanterError
from instanter.robots.fast.tokens import ActionTokenizer
from tests.golden import ROOT, read_case

CASE = ROOT / "pi0fast-openpi-libero"
FAST = ActionTokenizer.read(CASE / "action_tokenizer")


def action_tokens(call):
    """Between `Action: ` and the closing bar, counted down from below the language's last 128 ids."""
    size = len(sentencepiece.SentencePieceProcessor(str(CASE / "tokenizer/paligemma_tokenizer.model")))
    return [size - 129 - token for token in call["generated_ids"][3:-2]]


@pytest.mark.parametrize("call", read_case(CASE)["calls"], ids=lambda call: call["actions"])
def test_openpis_tokens_give_openpis_actions(call):
    (file,) = CASE.rglob("norm_stats.json")
    low, high = (np.array(json.loads(file.read_text())["norm_stats"]["actions"][name]) for name in ("q01", "q99"))
    actions = (FAST.decode(action_tokens(call), 10, 7) + 1) / 2 * (high - low + 1e-6) + low
    actions[:, :6] += call["state"][:6]
    np.testing.assert_allclose(actions, np.load(CASE / call["actions"]), atol=1e-6)


def assert_spelled_as_the_library_does(folder):
    library, pieces = (
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
        ActionTokenizer.read(folder).pieces,
    )
    runs = np.random.default_rng(0).integers(len(pieces), size=(2000, 3)).tolist()
    for run in [*([token] for token in range(len(pieces))), *runs]:
        assert b"".join(pieces[token] for token in run).decode(errors="replace") == library.decode(run)


def test_tokens_are_spelled_as_the_library_does():
    assert_spelled_as_the_library_does(CASE / "action_tokenizer")


def test_so_are_those_that_a_user_fitted(reference_data):
    assert_spelled_as_the_library_does(reference_data / "policies/fast-tokenizer-refit")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tokens: [*tokens, 0], "expected 10 x 7 action coefficients, and the model gave 71"),
        (lambda tokens: [], "the model gave 0"),
        (lambda tokens: [-1, *tokens], "none of the 384 action tokens"),
        (lambda tokens: [*tokens, FAST.pieces.index(b"\xc2")], "break a coefficient"),
    ],
)
def test_a_malformed_chunk_is_an_error(spoil, message):
    with pytest.raises(InstanterError, match=message):
        FAST.decode(spoil(action_tokens(read_case(CASE)["calls"][0])), 10, 7)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("processor_config.json", {"scale": 0}, "scale"),
        ("processor_config.json", {"min_token": None}, "min_token"),
        ("tokenizer.json", {"decoder": {"type": "Metaspace"}}, "ByteLevel"),
        ("tokenizer.json", {"model": {"vocab": {"a": 0, "b": 2}}}, "each id from 0 to 1 once"),
    ],
)
def test_files_of_another_kind_are_refused(tmp_path, file, change, message):
    path = shutil.copytree(CASE / "action_tokenizer", tmp_path / "fast") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CheckpointError, match=f"{file}.*{message}"):
        ActionTokenizer.read(path.parent)
