"""`policyport serve` against MLServer on the same ONNX file, over loopback, and its memory under load.

Needs wrk, and `make .venvs/mlserver`. Both servers are one process with metrics on and the access log off.
MLServer's worker pool is off too, which is its faster setting for a model this small.
"""

import argparse
import json
import math
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

import policyport

HERE = Path(__file__).resolve().parent
MLSERVER = HERE.parent / ".venvs" / "mlserver" / "bin" / "mlserver"
HOST = "127.0.0.1"
OBS = np.random.default_rng(0).standard_normal(17).astype("f4")
BODY = json.dumps({"inputs": [{"name": "obs", "shape": [1, 17], "datatype": "FP32", "data": OBS.tolist()}]})
WRK_SCRIPT = f"""
wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", [==[{BODY}]==], "application/json"
function done(summary, latency)
  local e = summary.errors
  print("result", summary.requests, summary.duration, latency:percentile(99),
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


def export(folder):
    """Write the bundle, and give the action that both servers must return."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(17, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 6))
    policyport.export(net, folder, obs_shape=(17,))
    return net(torch.tensor(OBS)).detach().numpy()


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def ours(bundle, port):
    return [sys.executable, "-m", "policyport", "serve", bundle, "--port", str(port)]


def mlserver(bundle, port, grpc_port, metrics_port):
    folder = bundle.with_name("mlserver")
    folder.mkdir()
    ports = {"http_port": port, "grpc_port": grpc_port, "metrics_port": metrics_port}
    settings = {"host": HOST, **ports, "parallel_workers": 0, "debug": False}
    model = {"name": "policy", "implementation": "serving_mlserver_runtime.OnnxModel"}
    (folder / "settings.json").write_text(json.dumps(settings))
    parameters = {"uri": str(bundle / "policy.onnx")}
    (folder / "model-settings.json").write_text(json.dumps(model | {"parameters": parameters}))
    shutil.copy(HERE / "serving_mlserver_runtime.py", folder)
    return [MLSERVER, "start", folder]


@contextmanager
def serving(command, port, scratch, expected):
    """The server's process id and its URL, once it gives the expected action."""
    url, log = f"http://{HOST}:{port}/v2/models/policy/infer", scratch / f"{port}.log"
    request = urllib.request.Request(url, BODY.encode(), {"Content-Type": "application/json"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, cwd=scratch) as process:
        try:
            reply, deadline = None, time.monotonic() + 120
            while reply is None:
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.5)
                with suppress(OSError):
                    reply = json.load(direct.open(request, timeout=10))
            np.testing.assert_allclose(reply["outputs"][0]["data"], expected, atol=1e-5)
            yield process.pid, url
        finally:
            process.terminate()


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def resident_mib(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def load(server, script, connections, seconds):
    pid, url = server
    before = cpu_seconds(pid)
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=10s", "-s", script, url]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    requests, microseconds, p99, errors = map(float, output.rpartition("result")[2].split())
    assert not errors, output
    return {
        "requests": int(requests),
        "rate": requests / microseconds * 1e6,
        "p99": p99 / 1000,
        "cpu": (cpu_seconds(pid) - before) / requests * 1e6,
    }


def compare(servers, script, rounds, seconds):
    print(
        "| Connections | Server | Requests/s | p99, ms | Server CPU per request, µs | Rate over MLServer's |"
    )
    print("|---|---|---|---|---|---|")
    for connections in (1, 32):
        runs = [[load(x, script, connections, seconds) for x in servers.values()] for _ in range(rounds)]
        medians = {
            name: {key: statistics.median(run[key] for run in own) for key in own[0]}
            for name, own in zip(servers, zip(*runs, strict=True), strict=True)
        }
        for name, m in medians.items():
            ratio = m["rate"] / medians["MLServer"]["rate"]
            figures = f"{m['rate']:,.0f} | {m['p99']:.2f} | {m['cpu']:.0f} | {ratio:.1f}×"
            print(f"| {connections} | {name} | {figures} |")


def memory(server, script, requests):
    print("\n| Further requests | policyport's resident memory, MiB |\n|---|---|")
    done, rate = 0, load(server, script, 32, 1)["rate"]
    for mark in np.linspace(0, requests, 5):
        while done < mark:
            done += load(server, script, 32, math.ceil((mark - done) / rate))["requests"]
        print(f"| {done:,} | {resident_mib(server[0]):.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="one short round, and 20,000 requests for memory"
    )
    rounds, seconds, requests = (1, 2, 20_000) if parser.parse_args().quick else (5, 2, 200_000)
    if not shutil.which("wrk") or not MLSERVER.exists():
        sys.exit("This needs wrk (on Debian: apt install wrk), and `make .venvs/mlserver`.")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        scratch = Path(folder)
        bundle, script, ports = scratch / "policy", scratch / "post.lua", free_ports(4)
        expected = export(bundle)
        script.write_text(WRK_SCRIPT)
        commands = {"policyport": ours(bundle, ports[0]), "MLServer": mlserver(bundle, *ports[1:])}
        servers = {
            name: stack.enter_context(serving(command, port, scratch, expected))
            for (name, command), port in zip(commands.items(), ports, strict=False)
        }
        for server in servers.values():
            load(server, script, 32, 1)  # warms it up
        print(f"A 17-256-256-6 network, one row of JSON per request. Medians of {rounds} × {seconds} s.\n")
        compare(servers, script, rounds, seconds)
        memory(servers["policyport"], script, requests)


if __name__ == "__main__":
    main()
