import json
import os
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest

from disagg import download
from tests.checkpoints import tiny


def test_a_snapshot_is_complete_without_its_repositorys_other_folders(tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--maker--llama"
    snapshot = shutil.copytree(tiny("llama"), repository / "snapshots" / commit)
    names = [path.name for path in snapshot.iterdir()] + ["original/params.json"]
    tree = {"format_version": 1, "files": {name: {"size": 1, "blob_id": commit} for name in names}}
    for name, text in [("refs/main", commit), (f"trees/{commit}.json", json.dumps(tree))]:
        (repository / name).parent.mkdir()
        (repository / name).write_text(text)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None, raising=False)
    assert download.find("maker/llama") == snapshot


def test_a_failed_import_is_not_blamed_on_the_models_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError):
        download.find("maker/llama")


def test_a_lack_of_memory_is_not_blamed_on_the_models_name(monkeypatch):
    def run_out(*arguments, **keywords):
        raise MemoryError

    monkeypatch.setattr(huggingface_hub, "snapshot_download", run_out)
    with pytest.raises(MemoryError):
        download.find("maker/llama")


def test_the_weights_are_the_files_that_the_index_names(tmp_path, monkeypatch):
    remote = shutil.copytree(tiny("llama"), tmp_path / "remote")
    index = remote / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"layers-'))
    for shard in remote.glob("model-*"):
        shard.rename(remote / shard.name.replace("model-", "layers-"))
    needed = {path.name for path in remote.glob("*.safetensors")}
    for unneeded in ("consolidated.safetensors", "model-old.safetensors"):
        (remote / unneeded).touch()
    here = tmp_path / "here"
    here.mkdir()
    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=f) for f in os.listdir(remote)])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(huggingface_hub, "model_info", lambda name, revision: listing)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, file, **__: shutil.copy(remote / file, here)
    )
    assert download.find("maker/llama") == here
    assert {path.name for path in here.glob("*.safetensors")} == needed
