import hashlib
from pathlib import Path

import pytest


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Lays out the files in tmp_path/files as Hugging Face's cache holds them: as links to blobs."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "files").mkdir()

    def lay_out(hub_id, revision="main"):
        repository, commit = tmp_path / "cache" / f"models--{hub_id.replace('/', '--')}", "a" * 40
        for part in ("blobs", "refs", f"snapshots/{commit}"):
            (repository / part).mkdir(parents=True)
        (repository / "refs" / revision).write_text(commit)
        for file in filter(Path.is_file, (tmp_path / "files").rglob("*")):
            blob = repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
            blob.write_bytes(file.read_bytes())
            link = repository / "snapshots" / commit / file.relative_to(tmp_path / "files")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(blob)

    return lay_out
