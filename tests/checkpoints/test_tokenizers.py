import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from instanter.checkpoints import tokenizers
from instanter.checkpoints.tokenizers import TokenizerSource
from instanter.errors import CheckpointError
from tests.golden import ROOT

PIECES = ROOT / "pi05-openpi-aloha/tokenizer/paligemma_tokenizer.model"
JSON = ROOT / "pi05-lerobot-so101/tokenizer/tokenizer.json"
SIZES = {PIECES: 420, JSON: 412}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "checkpoint").mkdir()
    return tmp_path


@pytest.fixture
def server(monkeypatch):
    """Serves the small tokenizer in place of the real one."""

    class Handler(BaseHTTPRequestHandler):
        body, status, requests = PIECES.read_bytes(), 200, 0

        def do_GET(self):
            Handler.requests += 1
            self.send_response(Handler.status)
            self.end_headers()
            self.wfile.write(Handler.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(tokenizers, "_URL", f"http://127.0.0.1:{http.server_port}/tokenizer.model")
        monkeypatch.setattr(tokenizers, "_MD5", hashlib.md5(Handler.body).hexdigest())
        monkeypatch.setattr(tokenizers, "PALIGEMMA_SIZE", SIZES[PIECES])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield Handler
        http.shutdown()


def place(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, target)


def edited(home, edit):
    contents = json.loads(JSON.read_text())
    edit(contents)
    (home / "tokenizer.json").write_text(json.dumps(contents))
    return TokenizerSource(home / "checkpoint", SIZES[JSON], home / "tokenizer.json")


@pytest.mark.parametrize("path", SIZES, ids=lambda path: path.name)
def test_special_tokens_in_a_prompt_stay_text(home, path):
    tokens = TokenizerSource(home, SIZES[path], path.parent).open().encode("a <pad><eos><bos><image>")
    assert len(tokens) > 10
    assert all(3 < token < SIZES[path] for token in tokens)


def test_an_ordinary_token_past_the_table_stays_text(home):
    tokenizer = edited(home, lambda contents: contents["added_tokens"][-1].update(special=False)).open()
    assert max(tokenizer.encode("<image>")) < SIZES[JSON]


def test_saved_truncation_and_padding_are_ignored(home):
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 50}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"}
    tokenizer = edited(home, lambda contents: contents.update(truncation=truncation, padding=padding)).open()
    text = "pick up the red cube"
    assert tokenizer.encode(text) == TokenizerSource(home, SIZES[JSON], JSON).open().encode(text)


@pytest.mark.parametrize(
    "where",
    [
        "checkpoint/tokenizer.model",
        "checkpoint/tokenizer/paligemma_tokenizer.model",
        ".cache/instanter/paligemma_tokenizer.model",
        ".cache/openpi/big_vision/paligemma_tokenizer.model",
        "hub/models--google--paligemma-3b-pt-224/snapshots/abc/tokenizer.model",
    ],
)
def test_the_usual_places_are_searched(home, where):
    reference = home / "hub/models--google--paligemma-3b-pt-224/refs/main"
    reference.parent.mkdir(parents=True)
    reference.write_text("abc")
    source = TokenizerSource(home / "checkpoint", SIZES[PIECES])
    assert source.find() is None
    place(PIECES, home / where)
    assert source.find() == home / where
    assert source.open().size == SIZES[PIECES]


def test_a_checkpoint_that_names_its_own_tokenizer_never_gets_paligemmas(home, server):
    place(PIECES, home / ".cache/openpi/big_vision/paligemma_tokenizer.model")
    source = TokenizerSource(home / "checkpoint", SIZES[PIECES], name="me/words")
    with pytest.raises(CheckpointError, match="names 'me/words'"):
        source.open()
    assert server.requests == 0
    assert place(PIECES, home / "checkpoint/me/words/tokenizer.model") == source.find()


def test_a_wrong_path_is_not_made_up_for(home):
    place(PIECES, home / "checkpoint/tokenizer.model")
    with pytest.raises(CheckpointError, match="elsewhere"):
        TokenizerSource(home / "checkpoint", SIZES[PIECES], home / "elsewhere").open()


def test_a_download_happens_once(home, server):
    source = TokenizerSource(home / "checkpoint", SIZES[PIECES])
    assert (source.find(), server.requests) == (None, 0)
    assert source.open().encode("open") == source.open().encode("open") != []
    assert server.requests == 1
    assert [path.name for path in (home / ".cache/instanter").iterdir()] == ["paligemma_tokenizer.model"]


@pytest.mark.parametrize(("fault", "message"), [({"body": b"cut short"}, "checksum"), ({"status": 503}, "503")])
def test_a_failed_download_leaves_nothing(home, server, monkeypatch, fault, message):
    monkeypatch.setattr(server, *next(iter(fault.items())))
    with pytest.raises(CheckpointError, match=f"{message}.*tokenizer="):
        TokenizerSource(home / "checkpoint", SIZES[PIECES]).open()
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_nothing_is_downloaded_offline_or_in_vain(home, server, monkeypatch):
    with pytest.raises(CheckpointError, match="does not fit"):
        TokenizerSource(home / "checkpoint", 300).open()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        TokenizerSource(home / "checkpoint", SIZES[PIECES]).open()
    assert server.requests == 0


def test_ids_past_the_embedding_table_are_refused(home):
    with pytest.raises(CheckpointError, match=r"420 tokens.*412 rows"):
        TokenizerSource(home, 412, PIECES).open()


def test_a_smaller_tokenizer_is_refused_from_a_cache_and_warned_of_when_given(home, caplog):
    cached = place(PIECES, home / ".cache/openpi/big_vision/paligemma_tokenizer.model")
    with pytest.raises(CheckpointError, match=r"420 tokens.*1000 rows"):
        TokenizerSource(home / "checkpoint", 1000).open()
    TokenizerSource(home / "checkpoint", 1000, cached).open()
    assert "420 tokens" in caplog.text


def test_another_models_tokenizer_is_refused(home):
    (home / "tokenizer.json").write_text(JSON.read_text().replace("<bos>", "<s>"))
    with pytest.raises(CheckpointError, match="not PaliGemma's"):
        TokenizerSource(home, SIZES[JSON]).open()


@pytest.mark.parametrize(
    "data",
    [b"", PIECES.read_bytes()[:3000], JSON.read_bytes()[:3000], b"{}", b"version https://git-lfs.github.com/spec/v1"],
    ids=["empty", "cut model", "cut json", "other json", "pointer"],
)
def test_a_damaged_file_is_refused(home, data):
    (home / "file").write_bytes(data)
    with pytest.raises(CheckpointError, match=str(home / "file")):
        TokenizerSource(home, 420, home / "file").open()
