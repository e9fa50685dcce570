"""Starting, replacing a bundle under load, and stopping."""

import json
import shutil
import signal
import socket

import numpy as np
import pytest
import torch

import policyport
from policyport.serving.model import Model
from tests.policies.bundles import export_scaling
from tests.policies.modules import mlp
from tests.serving.servers import HOST, eventually, load, predict_path, running

pytestmark = pytest.mark.xdist_group("deploy")

PATH, ONE = predict_path("policy"), {"instances": [[1]]}


def factor(server):
    return server.request("POST", PATH, ONE)[1]["predictions"][0][0]


def test_reloads_without_dropping_a_request(copy_of, bundles):
    folder = copy_of("doubling")
    with running(folder) as server, load(server, PATH, ONE) as replies:

        def refusals():
            return server.total("policyport_reloads_total", outcome="refused")

        export_scaling(5, folder)
        eventually(lambda: factor(server) == 5)
        for damage in (
            lambda: (folder / "policy.onnx").write_bytes(b"broken"),
            lambda: shutil.rmtree(folder),
            lambda: shutil.copytree(bundles("tripling"), folder, ignore=shutil.ignore_patterns("*.onnx")),
        ):
            before = refusals()
            damage()
            eventually(lambda: refusals() > before)  # noqa: B023
            assert factor(server) == 5
        shutil.copy(bundles("tripling") / "policy.onnx", folder)  # the slow copy ends
        eventually(lambda: replies[-1] == (200, {"predictions": [[3]]}))
        log = server.errors()
    assert {(status, reply["predictions"][0][0]) for status, reply in replies} == {
        (200, x) for x in (2, 5, 3)
    }
    assert "Still serving the earlier policy: policy.onnx in" in log and "Traceback" not in log


def test_takes_infinity_that_the_policy_clamps(tmp_path):
    policyport.export(torch.nn.Hardtanh(-5, 5), tmp_path / "policy", obs_shape=(1,))
    with running(tmp_path / "policy") as server:
        assert server.request("POST", PATH, {"instances": [[float("inf")]]}) == (200, {"predictions": [[5]]})


def test_refuses_infinity_that_an_argmax_would_hide(tmp_path):
    policyport.export(mlp(2, 16, 3), tmp_path / "policy", obs_shape=(2,), head="argmax")
    with pytest.raises(policyport.InputError, match="obs holds infinity"):
        Model("policy", tmp_path / "policy", "onnx").act({"obs": np.full((1, 2), np.inf, "f4")})


def test_follows_a_link_and_takes_its_name(bundles, tmp_path):
    (tmp_path / "policy").symlink_to(bundles("doubling"))
    with running(f"{tmp_path}/policy/") as server:
        assert factor(server) == 2
        (tmp_path / "next").symlink_to(bundles("tripling"))
        (tmp_path / "next").replace(tmp_path / "policy")
        eventually(lambda: factor(server) == 3)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_finishes_a_request_before_it_stops(copy_of, stop):
    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex((HOST, server.port)) != 0

    body = json.dumps(ONE).encode()
    with running(copy_of("doubling")) as server, server.connect() as connection:
        connection.putrequest("POST", PATH)
        connection.putheader("Content-Length", len(body))
        connection.endheaders(body[:5])
        assert factor(server) == 2  # so the earlier request has arrived
        server.process.send_signal(stop)
        eventually(refuses_connections)
        connection.send(body[5:])
        assert json.load(connection.getresponse()) == {"predictions": [[2]]}
        assert (server.process.wait(30), server.errors()) == (0, "")


def test_says_why_it_cannot_start(cli, server, bundles, copy_of, tmp_path):
    model = copy_of("doubling", "model")
    manifest = json.loads((model / "policy.json").read_text())
    (model / "policy.json").write_text(json.dumps(manifest | {"kind": "model"}))
    good = bundles("doubling")
    for arguments, message in (
        ([tmp_path / "absent"], "does not exist"),
        ([model], "holds a model, not a policy"),
        ([good, "--target", "tflite"], "but not tflite. Add it with"),
        ([good, copy_of("tripling", "doubling")], "would both be served as 'doubling'"),
        ([good, "--replicas", "2"], "--replicas needs --ray"),
        ([good], f"Cannot listen on http://{HOST}:{server.port}"),
    ):
        result = cli("serve", *arguments, "--port", server.port, timeout=60)
        assert (result.returncode, result.stdout) == (2, "")
        assert message in result.stderr and "Traceback" not in result.stderr
