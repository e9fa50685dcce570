"""One step of the networks in camera_networks.py, in float32 and int8: our C beside other engines.

    python benchmarks/camera_speed.py FOLDER

Install openvino and MNN to have them as peers in float32. In int8 the peers are onnxruntime and LiteRT, on
the files that their own tools make. What FOLDER holds of an earlier run is not exported again.

The limit of a second thread is measured in the same turns: two copies of the policy, each on a core.
"""

import importlib.util
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from camera_networks import networks
from peer_files import PEERS, write_peer_file

import policyport
from policyport.graph.lower import lower
from policyport.runtime.runners import open_program

ROUNDS, STEPS = 16, 5


def ours(target):
    def open_engine(bundle, threads):
        return policyport.load(bundle, target, threads=threads).act

    return open_engine


def openvino(bundle, threads):
    import openvino

    core, settings = openvino.Core(), {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    model = core.read_model(bundle / "policy.onnx")
    model.reshape([1, *(x.get_length() for x in list(model.input().partial_shape)[1:])])
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda obs: request.infer([obs[None]], share_inputs=True)[0][0]


def mnn(bundle, threads):
    import MNN

    if not (file := bundle.with_suffix(".mnn")).exists():
        # The converter itself, without the command around it, which reports each use.
        words = ["convert", "-f", "ONNX", "--modelFile", str(bundle / "policy.onnx"), "--MNNModel", str(file)]
        subprocess.run(
            [sys.executable, "-c", f"import _tools; _tools.mnnconvert({words})"],
            capture_output=True,
            check=True,
        )
    if not file.exists():  # it could not convert this network
        return None
    runtime = MNN.nn.create_runtime_manager(({"backend": 0, "precision": "high", "numThread": threads},))
    module = MNN.nn.load_module_from_file(str(file), ["obs"], ["action"], runtime_manager=runtime)
    return lambda obs: module.forward(MNN.expr.const(obs, [1, *obs.shape], MNN.expr.NCHW)).read()[0].copy()


ENGINES = {"onnxruntime": ours("onnx"), "LiteRT": ours("tflite")}
ENGINES |= {name: x for name, x in (("openvino", openvino), ("MNN", mnn)) if importlib.util.find_spec(name)}
ENGINES["C"] = ours("c")


def side_by_side(bundle):
    first, second, other_core = ours("c")(bundle, 1), ours("c")(bundle, 1), ThreadPoolExecutor(1)

    def step(obs):
        pending = other_core.submit(second, obs)
        first(obs)
        return pending.result()

    return step


def export(network, shape, bundle):
    """Write the bundle, and one in int8 beside it. Both are timed for C alone, on the same recording."""
    obs, trace = torch.randn(64, *shape), bundle.with_suffix(".npz")
    np.savez(trace, obs=obs, action=network(obs).detach(), episode_start=np.arange(64) == 0)
    for suffix, options in (("", {}), ("-int8", {"precision": "int8", "max_error": 0.1})):
        start = time.perf_counter()
        policyport.export(network, f"{bundle}{suffix}", obs_shape=shape, to=["c"], trace=trace, **options)
        print(f"Exported {bundle.name}{suffix} in {time.perf_counter() - start:.0f} s", file=sys.stderr)
    policyport.export(bundle, bundle, to=["tflite"])


def in_int8(bundle):
    """Each engine's step in int8, on one thread."""
    out = bundle.with_name(f"{bundle.name}-int8")
    steps, program = {"C": ours("c")(out, 1)}, lower(ir.load(bundle / "policy.onnx"), 1)
    for peer, target in PEERS.items():
        if not (out / f"int8.{target}").exists():
            write_peer_file(target, "int8", program, out)
        run = open_program(target, out, "int8")
        steps[peer] = lambda obs, run=run: run({"obs": obs[None]})["action"][0]
    return steps


def milliseconds(steps, obs):
    durations = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            time.sleep(0.05)  # for the last engine's threads to stop spinning
            for _ in range(STEPS):
                start = time.perf_counter()
                step(obs)
                durations[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(x) for name, x in durations.items()}


def main(folder):
    torch.set_num_threads(1)
    columns = [*ENGINES, "C over the fastest peer in float32", "C over one thread", "The limit of that"]
    print(f"| Network | Threads | {' | '.join(columns)} |\n|---|" + "---:|" * (len(columns) + 1))
    for name, (network, shape) in networks().items():
        bundle, obs = folder / name.split()[0], np.random.default_rng(0).standard_normal(shape, np.float32)
        if not bundle.exists():
            export(network, shape, bundle)
        expected = network(torch.from_numpy(obs[None]))[0].detach().numpy()
        steps = {
            (engine, n): open_engine(bundle, n) for n in (1, 2) for engine, open_engine in ENGINES.items()
        }
        steps = {key: step for key, step in steps.items() if step}
        for key, step in steps.items():
            np.testing.assert_allclose(step(obs), expected, atol=1e-3, err_msg=str(key))
        int8 = {(engine, "int8"): step for engine, step in in_int8(bundle).items()}
        times = milliseconds(steps | int8 | {("C", "twice"): side_by_side(bundle)}, obs)
        for threads in (1, 2):
            row = {engine: x for (engine, n), x in times.items() if n == threads}
            cells = " | ".join(f"{row[engine]:.2f} ms" if engine in row else "–" for engine in ENGINES)
            own = row.pop("C")
            gains = f"{min(row.values()) / own:.2f}× | {times['C', 1] / own:.2f}×"
            limit = 2 * times["C", 1] / times["C", "twice"] if threads > 1 else 1
            print(f"| {name} | {threads} | {cells} | {gains} | {limit:.2f}× |", flush=True)
        fastest = min(x for (engine, n), x in times.items() if n == 1 and engine != "C")
        cells = " | ".join(f"{times[x, 'int8']:.2f} ms" if (x, "int8") in times else "–" for x in ENGINES)
        print(f"| {name}, int8 | 1 | {cells} | {fastest / times['C', 'int8']:.2f}× | | |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
