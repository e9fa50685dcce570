"""One real local Ray, which the command starts and stops. These tests share it, and run in order."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from tests.policies.bundles import AWKWARD, CORPUS
from tests.serving.servers import (
    HOST,
    PROTOCOLS,
    client,
    eventually,
    load,
    play,
    play_sequences,
    predict_path,
    reload_under_a_carried_state,
    running,
)

pytestmark = [
    pytest.mark.xdist_group("deploy"),
    pytest.mark.skipif(sys.platform != "linux", reason="finds Ray's processes in /proc"),
]

# A recurrent policy and one with a dict observation: real ones, where the corpus is at hand.
NAMES = list(CORPUS) if os.environ.get("POLICYPORT_CORPUS") else ["lstm", AWKWARD]
PATH, ONE = predict_path("policy"), {"instances": [[1]]}
LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


@pytest.fixture(scope="module")
def folder(bundles, tmp_path_factory):
    return shutil.copytree(bundles("doubling"), tmp_path_factory.mktemp("ray") / "policy")


@pytest.fixture(scope="module")
def counting(bundles, tmp_path_factory):
    return shutil.copytree(bundles("counting"), tmp_path_factory.mktemp("ray") / "counting")


@pytest.fixture(scope="module")
def cluster(bundles, folder, counting):
    with running(folder, counting, *map(bundles, NAMES), "--ray") as server:
        yield server


def descendants(server):
    """The command line of each process that the server started, by its id."""
    found, parents = {}, [server.process.pid]
    for parent in parents:
        with suppress(OSError):  # it has just ended
            found[parent] = Path(f"/proc/{parent}/cmdline").read_text().replace("\0", " ")
            for children in Path(f"/proc/{parent}/task").glob("*/children"):
                with suppress(OSError):
                    parents += map(int, children.read_text().split())
    return found


def replicas(server):
    return [pid for pid, command in descendants(server).items() if command.startswith("ray::ServeReplica")]


def answering(server, model="policy"):
    samples = server.samples("policyport_requests_total", model=model, code="200")
    return {sample.labels["replica"] for sample in samples}


@pytest.mark.parametrize("name", NAMES)
def test_plays_whole_episodes_across_replicas(cluster, bundles, name):
    for protocol in PROTOCOLS:
        with client(cluster, name, protocol) as act:
            play(act, bundles(name), episodes=1)
    eventually(lambda: len(answering(cluster, name)) == 2)


def test_replicas_run_at_the_commands_priority(cluster):
    priorities = {os.getpriority(os.PRIO_PROCESS, pid) for pid in (cluster.process.pid, *replicas(cluster))}
    assert len(priorities) == 1


def test_refuses_like_one_process(cluster):
    status, reply = cluster.request("POST", PATH, {"instances": [[float("nan")]]})
    assert status == 400 and "obs holds NaN" in reply["error"]
    assert cluster.request("POST", PATH, b"{}", {"Content-Length": 2**30})[0] == 413


def test_refuses_to_keep_a_sequences_state(cluster, bundles):
    with pytest.raises(InferenceServerException, match="On Ray any replica may take the next step"):
        play_sequences(cluster, bundles(NAMES[0]), players=1)


def test_stays_on_this_machine(cluster):
    processes, sockets = descendants(cluster), set()
    for pid in processes:
        for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
            with suppress(OSError):
                sockets.update(re.findall(r"socket:\[(\d+)]", str(descriptor.readlink())))
    tables = (Path("/proc/net", kind) for kind in ("tcp", "tcp6", "udp", "udp6"))
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    addresses = {row[1].split(":")[0] for row in rows if row[9] in sockets}
    assert addresses and addresses <= LOOPBACK
    assert not [command for command in processes.values() if "dashboard/dashboard.py" in command]


def test_reloads_without_dropping_a_request(cluster, bundles, folder):
    with load(cluster, PATH, ONE) as replies:
        (folder / "policy.onnx").write_bytes(b"broken")
        eventually(lambda: cluster.total("policyport_reloads_total", outcome="refused"))
        shutil.copytree(bundles("tripling"), folder, dirs_exist_ok=True)
        eventually(lambda: replies[-30:] == [(200, {"predictions": [[3]]})] * 30)
    assert {status for status, _ in replies} == {200}


def test_no_replica_feeds_a_carried_state_to_the_next_policy(cluster, bundles, counting):
    reload_under_a_carried_state(cluster, counting, bundles("counting-tens"))


def test_replaces_a_replica_that_is_killed_under_load(cluster, folder):
    shutil.rmtree(folder)  # so the new replica cannot have read it
    before = answering(cluster)
    with load(cluster, PATH, ONE, connections=3) as replies:
        os.kill(replicas(cluster)[0], signal.SIGKILL)
        eventually(lambda: replies[-1][0] == 200 and len(replicas(cluster)) == 2)
        eventually(lambda: answering(cluster) - before, seconds=120)
    lost = [status for status, reply in replies if reply != {"predictions": [[3]]}]
    assert len(lost) <= 3 and set(lost) <= {500, 503}  # only those that it had already taken


def test_joins_a_running_cluster(cluster, bundles):
    address = re.search(r"--gcs-address=(127\.0\.0\.1:\d+)", " ".join(descendants(cluster).values()))[1]
    options = ("--ray-address", address, "--replicas", "1")
    with running(bundles("tripling"), *options, port=cluster.port) as joined:
        eventually(lambda: [joined.request("GET", "/v1/models/policy")[0] for _ in range(8)] == [404] * 8)
        assert joined.request("POST", predict_path("tripling"), ONE) == (200, {"predictions": [[3]]})
    assert joined.process.returncode == 0


def test_says_when_no_cluster_answers(cli, bundles):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        address = f"{HOST}:{closed.getsockname()[1]}"
        result = cli("serve", bundles("doubling"), "--ray-address", address, timeout=120)
    assert result.returncode == 2 and result.stderr.startswith(
        f"Error: Cannot join the Ray cluster at {address}"
    )


LOSING_NAMES = """
from unittest import mock

import grpc.aio._server
import pytest

from policyport import InputError
from policyport.serving import ray_connection

ray = ray_connection.import_ray(None)
ray.init = mock.Mock(side_effect=SystemExit("Ray was started"))
for owner, name in [
    (ray._private.node.Node, "start_api_server"),
    (ray._private.ray_constants, "ENABLE_RAY_CLUSTER"),
    (grpc.aio._server.Server, "add_insecure_port"),
]:
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match=f"loopback.*{name} is gone"):
        for kind in getattr(owner, "__mro__", [owner]):
            if name in vars(kind):
                patch.delattr(kind, name)
        ray_connection.started(ray).__enter__()
ray._private.ray_constants.ENABLE_RAY_CLUSTER = True
with pytest.raises(InputError, match="loopback: it ignores"):
    ray_connection.started(ray).__enter__()

grpc.aio._server.Server.add_secure_port = add_port = mock.Mock()
ray_connection.keep_grpc_on_loopback()
grpc.aio._server.Server.add_secure_port("server", "0.0.0.0:7", "credentials")
add_port.assert_called_once_with("server", "127.0.0.1:7", "credentials")
"""


@pytest.mark.slow
def test_refuses_a_ray_that_the_patches_would_miss():
    result = subprocess.run([sys.executable, "-c", LOSING_NAMES], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_leaves_nothing_behind(cluster):
    def alive(pid):
        with suppress(OSError):
            return bool(Path(f"/proc/{pid}/cmdline").read_bytes())

    processes = descendants(cluster)
    temporary = Path(re.search(r"--temp[-_]dir=(\S+)", " ".join(processes.values()))[1])
    cluster.process.terminate()
    assert cluster.process.wait(60) == 0 and "Traceback" not in cluster.errors()
    eventually(lambda: not any(map(alive, processes)))
    assert not temporary.exists()
