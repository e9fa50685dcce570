"""The wasm target against onnxruntime-web and LiteRT.js, in Chromium, on one thread.

    POLICYPORT_CORPUS=... python benchmarks/wasm_speed.py [--quick] [--only TEXT]

It needs Chromium, and npm, with which it installs the peers in a temporary folder. Each contender is timed as
a page calls it: from an observation in a typed array to the action in one, with the state carried. First,
each must give the actions of the bundle's trace. Then they take turns, in bursts of about 3 ms over varied
observations, and each one's figure is its best burst.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from c_speed_policies import POLICIES

import policyport

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.targets.wasm.engines import CHROMIUM, run_in_chromium

PEERS = {"onnxruntime-web": "onnxruntime-web@1.31.1", "LiteRT.js": "@litertjs/core@2.5.3"}
GOALS = {**dict.fromkeys(list(POLICIES)[:4], 2.0), "Atari CNN": None}
STEPS = 16


def install_peers(site):
    command = ["npm", "install", "--prefix", site, "--silent", "--ignore-scripts", *PEERS.values()]
    subprocess.run(command, check=True)
    # With no bundler, LiteRT.js's one import by name has to be a path.
    entry = site / "node_modules/@litertjs/core/dist/index.js"
    entry.write_text(entry.read_text().replace('"@litertjs/wasm-utils"', '"../../wasm-utils/dist/index.js"'))


def first_steps(bundle):
    """What the browser needs to know, and the actions that it should find."""
    observation, *state = json.loads((bundle / "policy.json").read_text())["signature"]["inputs"]
    trace = np.load(bundle / "trace.npz")
    count = min([STEPS, *(np.flatnonzero(trace["episode_start"][1:]) + 1)])
    observations, actions = (trace[name][:count].reshape(count, -1) for name in ("obs", "action"))
    plan = {"folder": bundle.name, "observation": observation, "state": state}
    return plan | {"observations": observations.tolist()}, actions


def report(name, size, result):
    ours = result["policyport"]["us"]
    ratios = {peer: result[peer]["us"] / ours for peer in PEERS}
    peers = [f"{result[peer]['us']:.1f} µs ({ratio:.1f}×)" for peer, ratio in ratios.items()]
    goal = GOALS[name]
    verdict = f"{goal:g}×, {'met' if min(ratios.values()) >= goal else 'missed'}" if goal else ""
    print(f"| {name} | {size / 1000:,.0f} kB | {ours:.2f} µs | {' | '.join(peers)} | {verdict} |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="fewer turns")
    parser.add_argument("--only", default="", help="only the policies whose name holds this text")
    options = parser.parse_args()
    if CHROMIUM is None:
        parser.error("Chromium is not on the PATH")
    with tempfile.TemporaryDirectory() as scratch:
        site, bundles = Path(scratch), {}
        for name in (name for name in GOALS if options.only in name):
            if (subject := POLICIES[name][0]()) is None:
                print(f"{name} is left out: set POLICYPORT_CORPUS to the folder that holds it.\n")
                continue
            bundles[name] = site / str(len(bundles))
            policyport.export(subject.source, bundles[name], to=["tflite", "wasm"], **subject.options)
        if not bundles:
            parser.error(f"nothing to measure; the policies are: {', '.join(GOALS)}")
        install_peers(site)
        plans, expected = zip(*map(first_steps, bundles.values()), strict=True)
        (site / "plan.json").write_text(
            json.dumps({"subjects": plans, "rounds": 30 if options.quick else 300})
        )
        script = Path(shutil.copy(Path(__file__).with_suffix(".mjs"), site))
        results = run_in_chromium(script, timeout=900, precise_clock=True)

        print(subprocess.check_output([CHROMIUM, "--version"], text=True).strip(), *PEERS.values(), sep=", ")
        print(f"\n| Policy | policy.wasm | `act` | {' | '.join(PEERS)} | Goal |\n" + "|---" * 6 + "|")
        for (name, bundle), actions, result in zip(bundles.items(), expected, results, strict=True):
            for contender, found in result.items():
                np.testing.assert_allclose(found["actions"], actions, 1e-4, 1e-4, err_msg=contender)
            report(name, (bundle / "wasm/policy.wasm").stat().st_size, result)


if __name__ == "__main__":
    main()
