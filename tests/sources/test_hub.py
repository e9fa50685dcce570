"""Hub ids, served from a cache folder in offline mode."""

import hashlib
import os

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import constants

import policyport
from policyport import InputError, inspect
from policyport.sources.decision_transformer.loading import load_model
from policyport.sources.decision_transformer.options import TransformerOptions
from policyport.sources.registry import locate
from tests.policies.decision_transformer import SMALL, transformer
from tests.policies.onnx_files import first_output, mlp_file


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Lays out the files in tmp_path/files as Hugging Face's cache holds them: as links to blobs."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "files").mkdir()

    def lay_out(hub_id, revision="main"):
        repository, commit = tmp_path / "cache" / f"models--{hub_id.replace('/', '--')}", "a" * 40
        for part in ("blobs", "refs", f"snapshots/{commit}"):
            (repository / part).mkdir(parents=True)
        (repository / "refs" / revision).write_text(commit)
        for file in (tmp_path / "files").iterdir():
            blob = repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
            blob.write_bytes(file.read_bytes())
            (repository / "snapshots" / commit / file.name).symlink_to(blob)

    return lay_out


def test_a_decision_transformer_in_shards(publish, tmp_path):
    transformer(**SMALL).save_pretrained(tmp_path / "files", max_shard_size="70KB")
    assert len(list((tmp_path / "files").glob("*.safetensors"))) > 1
    publish("someone/dt-v1.5")
    loaded = load_model(locate("someone/dt-v1.5"), TransformerOptions())
    torch.testing.assert_close(loaded.state_dict(), transformer(**SMALL).state_dict(), rtol=0, atol=0)


def test_a_stable_baselines3_repository(publish, tmp_path):
    from stable_baselines3 import DQN

    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=1, seed=0)
    model.save(tmp_path / "files/dqn-CartPole-v1.zip")
    publish("someone/dqn-CartPole-v1")
    policyport.export("someone/dqn-CartPole-v1", "out")
    rows = np.random.default_rng(0).normal(size=(20, 4)).astype("f4")
    expected = model.predict(rows, deterministic=True)[0]
    np.testing.assert_array_equal(policyport.load("out").predict(rows)[0], expected)


def test_an_onnx_file_with_external_data_at_a_revision(publish, tmp_path, cli):
    file, obs = mlp_file(tmp_path / "files"), np.ones((1, 5), "f4")
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="actor.onnx.data", size_threshold=0)
    publish("someone/walker", revision="v2")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    result = cli("export", "someone/walker@v2", "-o", "out", env=offline)
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(policyport.load("out").predict(obs)[0], first_output(file, x=obs), atol=1e-5)


def test_repositories_without_one_checkpoint(publish, tmp_path):
    (tmp_path / "files/README.md").write_text("Soon.")
    publish("someone/empty")
    (tmp_path / "files/other.onnx").write_bytes(mlp_file(tmp_path / "files").read_bytes())
    publish("someone/two")
    (tmp_path / "files/config.json").write_text('{"model_type": "bert"}')
    publish("someone/bert")
    for hub_id, message in {
        "someone/empty": "holds no checkpoint",
        "someone/two": r"several checkpoints.*actor\.onnx.*other\.onnx",
        "someone/bert": "someone/bert holds a model of the type 'bert'",
        "someone/absent": "does not exist as a file or folder, and could not be downloaded",
    }.items():
        with pytest.raises(InputError, match=message):
            inspect(hub_id)


@pytest.mark.parametrize("path", ["files/modle", "runs/model.zip", "./runs/model", "runs/1/model", "model"])
@pytest.mark.usefixtures("publish")
def test_a_mistyped_path_is_no_hub_id(path):
    with pytest.raises(InputError, match=r"does not exist\. Check the path\.$"):
        policyport.export(path, "out")
