"""The returns of the corpus's policies in float16 and int8, beside those of the peers' own files.

    POLICYPORT_CORPUS=... python benchmarks/precision_returns.py [--only TEXT] [--episodes N]

Each policy that has an environment is exported with `--precision` and its defaults. Then every file plays the
same seeds, which no export has played. A robot's return is the metres that it walked, or none if it fell.
"""

import argparse
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx_ir as ir
from peer_files import PEERS, PRECISIONS, write_peer_file

import policyport
from policyport.contract.manifest import Manifest
from policyport.graph.lower import lower
from policyport.runtime.runners import open_policy, open_program
from policyport.verification.closed_loop import ClosedLoop
from policyport.verification.returns import random_runner
from policyport.workflows.environments import opened

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.policies.tianshou_kinds import corpus_policy

FIRST_SEED = 5_000_000
TARGETS = ("c", "tflite")


def cases(corpus):
    for file in sorted(corpus.glob("**/case.json"), key=lambda path: path.parent.name):
        case = json.loads(file.read_text())
        if env := case.get("env"):
            yield file.parent, case, str(file.parent / env) if env.endswith(".xml") else env


def export_float32(folder, case, env, out):
    source, options = folder / case["checkpoint"], case.get("options", {}) | {"env": env, "episodes": 1}
    options |= {key: folder / options[key] for key in options.keys() & {"controller", "config", "normalizer"}}
    if folder.name.startswith("tianshou"):
        source, options = corpus_policy(case["kind"]), options | {"weights": source}
    policyport.export(source, out, to=TARGETS, **options, **case.get("answers", {}))


def measure(folder, case, env, scratch, episodes):
    master = scratch / "float32"
    export_float32(folder, case, env, master)
    manifest, program = (
        Manifest.from_json(policyport.inspect(master)),
        lower(ir.load(master / "policy.onnx"), 1),
    )
    with opened(env, manifest) as environment:
        loop = ClosedLoop(environment, manifest, episodes, None)

        def mean_return(runner):
            played = [loop.episode(runner, FIRST_SEED + number) for number in range(episodes)]
            return np.mean([0 if x.walk and x.walk.fell else x.total_reward for x in played])

        original = mean_return(open_policy("onnx", master, manifest))
        gain = original - mean_return(random_runner(manifest, np.random.default_rng(0)))

        def cell(runner):
            own = mean_return(runner)
            return f"{own:,.4g} ({(original - own) / gain:.1%})"

        for precision in PRECISIONS:
            cells = [folder.name, f"{original:,.4g}", precision]
            try:
                report = policyport.export(
                    master, scratch / precision, env=env, precision=precision, episodes=1
                )
                figures = report.precision["c"]
                cells.append(f"{figures['bytes'] / figures['float32_bytes']:.2f}")
                cells.append(f"{max(x['loss']['episodes'] for x in report.precision.values()):,}")
                cells += [cell(open_policy(x, scratch / precision, manifest)) for x in TARGETS]
            except (policyport.InputError, policyport.VerificationError) as error:
                print(error, file=sys.stderr)
                cells += ["", "", *["refused"] * len(TARGETS)]
            for target in PEERS.values():
                try:
                    write_peer_file(target, precision, program, scratch)
                    cells.append(cell(open_program(target, scratch, precision)))
                except Exception as error:  # whatever a peer's tool raises
                    print(f"{target}: {str(error)[:200]}", file=sys.stderr)
                    cells.append("fails")
            yield cells


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help="only the policies whose name holds this text")
    parser.add_argument("--episodes", type=int, default=50)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    header = ["Policy", "float32", "Precision", "Size in C", "Episodes to accept", "C", "TFLite", *PEERS]
    print("Mean returns, and in brackets the loss as a share of the gain over a random policy.\n")
    print(f"| {' | '.join(header)} |\n|---{'|---:' * (len(header) - 1)}|")
    for folder, case, env in cases(Path(os.environ["POLICYPORT_CORPUS"])):
        if options.only in folder.name:
            with tempfile.TemporaryDirectory() as scratch:
                for cells in measure(folder, case, env, Path(scratch), options.episodes):
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
