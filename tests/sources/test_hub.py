"""Hub ids, served from a cache folder in offline mode, or by a small Hub on loopback."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
import pytest
import torch

import policyport
from policyport import InputError, inspect
from policyport.sources.base import Options
from policyport.sources.decision_transformer.loading import load_model
from policyport.sources.registry import locate
from tests.policies.decision_transformer import SMALL, transformer
from tests.policies.onnx_files import first_output, mlp_file


@pytest.fixture
def hub(tmp_path):
    """Serves tmp_path/files as someone/walker, at main. Gives the variables that lead a client there."""
    folder, commit = tmp_path / "files", "a" * 40
    folder.mkdir()

    def answer(path):
        files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        if "/someone/walker/" not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if f"/resolve/{commit}/" in path:
            content = files[path.partition(f"{commit}/")[2]]
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content
        if path.endswith(f"/tree/{commit}"):
            tree = [
                {"type": "file", "path": name, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for name, x in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if path.endswith("/revision/main"):
            return 200, {}, json.dumps({"id": "someone/walker", "sha": commit}).encode()
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, content = answer(unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        server.shutdown()


@pytest.mark.slow
def test_external_data_is_fetched_under_any_name_and_nothing_else(hub, tmp_path, cli):
    (folder := tmp_path / "files/onnx").mkdir()
    file, obs = mlp_file(folder), np.ones((1, 5), "f4")
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights[1].bin", size_threshold=0)
    for name in ("weights1.bin", "train.py"):
        (folder / name).write_text("Not needed.")
    result = cli("export", "someone/walker", "-o", "out", env=hub, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert {x.name for x in tmp_path.glob("home/hub/*/snapshots/*/onnx/*")} == {file.name, "weights[1].bin"}
    actions = policyport.load(tmp_path / "out").predict(obs)[0]
    np.testing.assert_allclose(actions, first_output(file, x=obs), atol=1e-5)


@pytest.mark.slow
def test_only_a_model_that_may_be_private_gets_advice_to_log_in(hub, tmp_path, cli):
    def error(hub_id, **more):
        return cli("inspect", hub_id, env=hub | more, cwd=tmp_path).stderr

    wrong, offline = error("someone/walker@v9"), error("someone/walker@v9", HF_HUB_OFFLINE="1")
    assert "has no revision 'v9'" in wrong and "must hold that revision" in offline
    assert "login" not in wrong + offline and "hf auth login" in error("someone/secret")


def test_a_decision_transformer_in_shards(publish, tmp_path):
    transformer(**SMALL).save_pretrained(tmp_path / "files", max_shard_size="70KB")
    assert len(list((tmp_path / "files").glob("*.safetensors"))) > 1
    publish("someone/dt-v1.5")
    loaded = load_model(locate("someone/dt-v1.5"), Options())
    torch.testing.assert_close(loaded.state_dict(), transformer(**SMALL).state_dict(), rtol=0, atol=0)


def test_a_stable_baselines3_repository(publish, tmp_path):
    from stable_baselines3 import DQN

    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=1, seed=0)
    model.save(tmp_path / "files/dqn-CartPole-v1.zip")
    publish("someone/dqn-CartPole-v1")
    policyport.export("someone/dqn-CartPole-v1", "out", normalizer=False)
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
