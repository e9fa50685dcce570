"""Driving exported files as an outside program would: by the contract, with nothing of policyport's."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import policyport

STORED_BUNDLE = Path(__file__).parent / "bundles" / "format-1"
TARGETS = ["onnx", "tflite", "savedmodel", "c"]
# The runs on old frameworks, and quick local ones, narrow this down. Others add wasm.
CHOSEN = os.environ.get("POLICYPORT_TEST_TARGETS", ",".join(TARGETS)).split(",")
HAS_COMPILER = any(map(shutil.which, ("cc", "gcc", "clang")))
AVAILABLE = [target for target in dict.fromkeys(TARGETS + CHOSEN) if target != "c" or HAS_COMPILER]
_ONNX_TYPES = {"tensor(float)": "f4", "tensor(int32)": "i4", "tensor(uint8)": "u1", "tensor(bool)": "?"}


def manifest_of(bundle):
    return json.loads((bundle / "policy.json").read_text())


def names_of(bundle, side):
    return [tensor["name"] for tensor in manifest_of(bundle)["signature"][side]]


def codes_of(report):
    return {finding.code for finding in report.findings}


def open_facts(source, out, **options):
    """What an export asks for: the usual value of each fact, by name."""
    with pytest.raises(policyport.MissingFacts) as caught:
        policyport.export(source, out, **options)
    return caught.value.facts


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def replay_in_onnxruntime(file, trace):
    """Every output at every step of `trace`, with the state carried and zeroed as the contract says."""
    session = onnxruntime.InferenceSession(str(file))
    names, steps, last = [output.name for output in session.get_outputs()], [], {}
    for step, starts in enumerate(trace["episode_start"]):
        feed = {}
        for given in session.get_inputs():
            dtype = _ONNX_TYPES[given.type]
            if given.name.startswith("state_"):
                feed[given.name] = (
                    np.zeros([1, *given.shape[1:]], dtype) if starts else last[f"next_{given.name}"]
                )
            else:
                feed[given.name] = trace[given.name][step : step + 1].astype(dtype)
        last = dict(zip(names, session.run(None, feed), strict=True))
        steps.append(last)
    return {name: np.concatenate([step[name] for step in steps]) for name in names}


def steps_of(manifest, trace):
    """The keywords for Policy.act at each step of `trace`."""

    def build(space, path, step):
        if space["type"] == "Dict":
            return {key: build(part, [*path, key], step) for key, part in space["spaces"]}
        if space["type"] == "Tuple":
            return tuple(build(part, [*path, index], step) for index, part in enumerate(space["spaces"]))
        if space["type"] == "Constant":
            return space["value"]
        return next(
            trace[x["name"]][step] for x in inputs if x["role"] == "observation" and x["path"] == path
        )

    inputs = manifest["signature"]["inputs"]
    keywords = [x for x in inputs if x["role"] in ("action_mask", "reward")]
    return [
        {
            "obs": build(manifest["observation_space"], [], step),
            **{x["role"]: trace[x["name"]][step] for x in keywords},
        }
        for step in range(len(trace["episode_start"]))
    ]


def assert_same_action(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = tuple(actual.values()), tuple(expected.values())
    if isinstance(expected, tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same_action(ours, theirs)
    elif np.asarray(actual).dtype.kind == "f":
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=1e-4 * max(1, np.abs(expected).max()), equal_nan=False
        )
    else:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_array_equal(actual, expected)


def assert_as_released(bundle, group, name):
    pinned = json.loads((Path(__file__).parent / "golden" / f"{group}.json").read_text(encoding="utf-8"))[
        name
    ]
    assert {key: manifest_of(bundle)[key] for key in pinned} == pinned
