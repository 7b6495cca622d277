import shutil

import huggingface_hub
import pytest

from instanter import CheckpointError
from instanter.robots.fast.source import ActionSource
from instanter.robots.fast.tokens import ActionTokenizer
from tests.golden import ROOT

FILES = ROOT / "pi0fast-openpi-libero/action_tokenizer"
COMMIT = "c" * 40
SNAPSHOT = f"hub/models--lab--fast/snapshots/{COMMIT}"


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    (references := tmp_path / "hub/models--lab--fast/refs").mkdir(parents=True)
    (references / "main").write_text(COMMIT)


def test_the_nearest_copy_is_found_and_the_users_choice_beats_the_checkpoints(tmp_path):
    source = ActionSource(tmp_path / "checkpoint", "lab/fast")
    assert source.find() is None
    for place in (SNAPSHOT, "lab/fast", "checkpoint/lab/fast", "checkpoint/action_tokenizer"):
        shutil.copytree(FILES, tmp_path / place)
        assert source.find().resolve() == tmp_path / place
    for name, place in (("lab/fast/tokenizer.json", "lab/fast"), (f"hf://lab/fast@{COMMIT}", SNAPSHOT)):
        assert ActionSource(tmp_path / "checkpoint", name, given=True).find().resolve() == tmp_path / place


def test_a_copy_that_the_checkpoint_has_lost_is_not_taken_from_the_working_folder(tmp_path):
    shutil.copytree(FILES, tmp_path / "action_tokenizer")
    with pytest.raises(CheckpointError, match="found no action tokenizer"):
        ActionSource(tmp_path / "checkpoint", "action_tokenizer").open()


def test_only_the_data_files_of_one_snapshot_are_downloaded(tmp_path, monkeypatch):
    asked, held = (
        [],
        {"processor_config.json": "processor_config.json", "bpe_tokenizer/tokenizer.json": "tokenizer.json"},
    )

    def download(repository, file, revision):
        asked.append((file, revision))
        if file not in held:
            raise huggingface_hub.errors.EntryNotFoundError(file)
        (path := tmp_path / SNAPSHOT / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(FILES / held[file], path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    source = ActionSource(tmp_path, "lab/fast")
    assert source.open() == source.open() == ActionTokenizer.read(FILES)
    assert asked == [
        ("processor_config.json", None),
        ("tokenizer.json", COMMIT),
        ("bpe_tokenizer/tokenizer.json", COMMIT),
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab/fast", "HF_HUB_OFFLINE.*Pass action_tokenizer="),
        ("./fast", "there is no folder"),
        ("hub", "processor_conf"),
    ],
)
def test_one_that_cannot_be_had_is_explained(tmp_path, name, message):
    with pytest.raises(CheckpointError, match=message):
        ActionSource(tmp_path, name, given=True).open()


def test_another_file_does_not_stand_for_the_tokenizer_beside_it(tmp_path):
    shutil.copyfile(FILES / "tokenizer.json", shutil.copytree(FILES, tmp_path / "fast") / "refitted.json")
    with pytest.raises(CheckpointError, match=r"refitted\.json is neither a folder nor"):
        ActionSource(tmp_path, "fast/refitted.json", given=True).open()
