"""Building an Android module with this machine's CMake, compiler and JDK, and calling it as an app would."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from policyport.bundle.reading import open_bundle
from policyport.contract.training import CHECKS_FILE, training_of
from policyport.verification.training import State, TrainingChecks
from tests.policies.bundles import trace_of
from tests.support import assert_same_action, manifest_of

WARNINGS = "-Wall -Wextra -Werror"


def run(*command, **keywords):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **keywords)


def must(*command, **keywords):
    result = run(*command, **keywords)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def build_library(module, folder, *options):
    javac = shutil.which("javac") or pytest.skip("javac is not installed")
    env = {"JAVA_HOME": str(Path(javac).resolve().parents[1]), **os.environ}
    must(
        "cmake", "-S", module / "src/main/cpp", "-B", folder, f"-DCMAKE_C_FLAGS={WARNINGS}", *options, env=env
    )
    must("cmake", "--build", folder)
    (library,) = folder.glob("lib*")
    return library


@dataclass
class Built:
    module: Path
    folder: Path
    backend: str = "NativeBackend"

    @classmethod
    def of(cls, module, folder):
        build_library(module, folder)
        sources = [path for path in module.glob("src/main/**/*.java") if path.name != "LiteRtBackend.java"]
        strict = ("-Xlint:all,-options", "-Xdoclint:all,-missing", "-Werror", "-encoding", "ascii")
        must("javac", "-J-XX:TieredStopAtLevel=1", "--release", "8", *strict, "-d", folder, *sources)
        return cls(module, folder)

    @property
    def package(self):
        return ".".join(next(self.folder.rglob("Policy.class")).parent.relative_to(self.folder).parts)

    def java(self, main, *arguments, before=(), **keywords):
        path = os.pathsep.join(map(str, (*before, self.folder, self.module / "src/main/resources")))
        options = (
            "-Xcheck:jni",
            "-Dfile.encoding=UTF-8",
            "-Dstdout.encoding=UTF-8",
            "-XX:TieredStopAtLevel=1",
        )
        return run(
            "java", *options, f"-Djava.library.path={self.folder}", "-cp", path, main, *arguments, **keywords
        )

    def call(self, driver, name, calls):
        """The result of each (method, arguments...) on one instance of the class `name`, or its exception."""

        def word(array):
            return ",".join(map(json.dumps, np.ravel(array).astype(float).tolist()))

        script = "".join(" ".join([method, *map(word, arrays)]) + "\n" for method, *arrays in calls)
        result = self.java("Replay", f"{self.package}.{name}", self.backend, before=[driver], input=script)
        complaints = result.stderr
        if self.backend == "LiteRtBackend":  # which logs that it has started
            complaints = re.sub(r"(?m)^(INFO: |.*TensorFlowLite).*\n", "", complaints)
        assert result.returncode == 0 and not complaints, result.stderr
        return [line if line.startswith("!") else json.loads(line) for line in result.stdout.splitlines()]


def build_driver(folder):
    must("javac", "-d", folder, Path(__file__).with_name("Replay.java"))
    return folder


def step_tensors(bundle, side):
    return [x for x in manifest_of(bundle)["signature"][side] if x["role"] not in ("state", "next_state")]


def assert_replays_its_trace(bundle, built, driver):
    trace, calls = trace_of(bundle), []
    inputs, outputs = (step_tensors(bundle, side) for side in ("inputs", "outputs"))
    for step, starts in enumerate(trace["episode_start"]):
        if starts:
            calls.append(("reset",))
        calls.append(("act", *(trace[x["name"]][step] for x in inputs)))
    results = [result for result in built.call(driver, "Policy", calls) if result is not None]
    assert len(results) == len(trace["episode_start"])
    for step, result in enumerate(results):
        for spec, value in zip(outputs, result if len(outputs) > 1 else [result], strict=True):
            assert_same_action(np.reshape(value, spec["shape"]), trace[spec["name"]][step])


def assert_learns_like_pytorch(bundle, built, driver):
    """The bundle holds batches with PyTorch's own losses and gradients."""
    with open_bundle(bundle) as opened:
        training = training_of(opened.manifest)
    checks = TrainingChecks.load(bundle / CHECKS_FILE, training)
    state = State.first(training, checks.weights)
    batches = [list(checks.feeds(step, state).values())[2:] for step in range(len(checks.losses))]
    act = ("act", *(checks.acted[port.name][0] for port in training.act.inputs[1:]))
    steps = [("train", *batch) for batch in batches]
    calls = [("weights",), act, ("restore", state.weights, state.optimizer), *steps]
    calls += [("restore", state.weights, [0]), ("weights",), act]
    first, before, _, *losses, refusal, learned, after = built.call(driver, "Trainer", calls)
    np.testing.assert_array_equal(np.float32(first), checks.weights)
    np.testing.assert_allclose(losses, checks.losses, rtol=1e-4, atol=1e-5)
    for gradient in checks.gradients:
        state = state.after(gradient, training.settings)
    np.testing.assert_allclose(learned, state.weights, rtol=0, atol=1e-5)
    assert_same_action(np.array(before[1]), checks.acted[training.act.outputs[1].name][0, 0])
    assert ": optimizer has 1 values" in refusal and after[-1] != before[-1]
