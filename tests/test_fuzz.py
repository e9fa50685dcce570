"""The readers that we wrote, on damaged input: the only outcomes are success and a clear error.

Each runs in a process of its own, under a memory cap. POLICYPORT_FUZZ_SECONDS sets for how long.
"""

import base64
import io
import json
import os
import pickle
import random
import resource
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

import policyport
from policyport.sources.base import Options
from policyport.sources.registry import source_for
from policyport.sources.sb3 import StableBaselines3
from policyport.steps.preprocessing import plan_preprocessing
from tests.support import STORED_BUNDLE, manifest_of

MEMORY_CAP = 2 * 2**30
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**31,
    10**400,
    1.5,
    "",
    "x",
    "inf",
    "../x",
    [],
    {},
    [[]],
    [-1],
    [10**9] * 3,
    {"type": "Box"},
]


def damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        patches = [rng.randbytes(1), b"", b"\xff" * 4, b"\x7f" * 8, data[other : other + 12]]
        data[at : at + rng.choice([0, 1, 1, 4])] = rng.choice(patches)
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def damaged_tree(tree, rng):
    if not isinstance(tree, (dict, list)) or not tree or rng.random() < 0.12:
        return rng.choice(ODD_VALUES)
    copy, key = tree.copy(), rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = damaged_tree(tree[key], rng)
    return copy


def damaged_json(tree, rng):
    return (
        json.dumps(damaged_tree(tree, rng)).encode()
        if rng.random() < 0.8
        else damaged_bytes(json.dumps(tree).encode(), rng)
    )


def damaged_zip(path, rng, damage=lambda name, data, rng: damaged_bytes(data, rng)):
    """Mostly with one member damaged and its checksum right, so that the reader gets past the container."""
    if rng.random() < 0.2:
        return damaged_bytes(path.read_bytes(), rng)
    buffer = io.BytesIO()
    with zipfile.ZipFile(path) as sound, zipfile.ZipFile(buffer, "w") as archive:
        chosen = rng.choice(sound.namelist())
        for name in sound.namelist():
            archive.writestr(
                name, damage(name, sound.read(name), rng) if name == chosen else sound.read(name)
            )
    return buffer.getvalue()


def damaged_npz(path, rng):
    return damaged_zip(path, rng, lambda name, data, rng: damaged_bytes(data[:128], rng) + data[128:])


def fuzz_manifest(folder, rng):
    (folder / "bundle/policy.json").write_bytes(damaged_json(manifest_of(STORED_BUNDLE), rng))
    assert policyport.load(folder / "bundle").manifest


def fuzz_trace(folder, rng):
    import policyport

    (folder / "trace.npz").write_bytes(damaged_npz(folder / "short.npz", rng))
    policyport.verify(STORED_BUNDLE, trace=folder / "trace.npz", target=["onnx"])


def fuzz_normalizer(folder, rng):

    forms = [
        lambda: damaged_json({"mean": [0, 1, 2, 3, 4, 5], "var": [1] * 6, "epsilon": 1e-8, "clip": 5}, rng),
        lambda: damaged_npz(folder / "stats.npz", rng),
        lambda: damaged_bytes((folder / "stats.pkl").read_bytes(), rng),
    ]
    (folder / "stats").write_bytes(rng.choice(forms)())
    assert plan_preprocessing(Options(normalizer=folder / "stats", obs_shape=(6,))).network_space


def fuzz_sb3(folder, rng):

    from policyport.sources.sb3.checkpoint import Checkpoint
    from policyport.sources.sb3.rebuild import rebuilt_agent

    def damage(name, data, rng):
        if name != "data":
            return damaged_bytes(data, rng)
        settings, key = (
            json.loads(data),
            rng.choice(["policy_class", "policy_kwargs", "observation_space", "action_space"]),
        )
        if rng.random() < 0.3:
            return (
                damaged_json(settings, rng)
                if rng.random() < 0.5
                else json.dumps(settings | {key: damaged_tree(settings[key], rng)})
            )
        pickled = damaged_bytes(base64.b64decode(settings[key][":serialized:"]), rng)
        return json.dumps(settings | {key: {":serialized:": base64.b64encode(pickled).decode()}})

    (folder / "damaged.zip").write_bytes(damaged_zip(folder / "model.zip", rng, damage))
    if isinstance(source_for(folder / "damaged.zip"), StableBaselines3):
        checkpoint = Checkpoint.open(folder / "damaged.zip")
        checkpoint.facts()
        rebuilt_agent(checkpoint, Options())


def fuzz(reader, folder, seconds):
    import tempfile

    tempfile.tempdir = str(folder)  # failed verifications leave their reports there
    if reader in ("sb3", "normalizer"):
        sys.modules["tensorboard.compat.notf"] = sys
        import stable_baselines3  # noqa: F401 (its libraries map more than the cap)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_CAP,) * 2)
    accepted, deadline, seed = 0, time.monotonic() + seconds, 0
    while seed < 150 or time.monotonic() < deadline:
        print(seed, file=sys.stderr)
        try:
            globals()[f"fuzz_{reader}"](folder, random.Random(seed))
            accepted += 1
        except policyport.PolicyportError:
            pass
        seed += 1
    print(accepted, seed)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap reads /proc")
@pytest.mark.parametrize("reader", ["manifest", "trace", "normalizer", "sb3"])
def test_damaged_input_is_read_or_clearly_refused(reader, tmp_path):
    from torch import nn

    from tests.policies.sb3 import make, normalized

    shutil.copytree(STORED_BUNDLE, tmp_path / "bundle")
    np.savez(
        tmp_path / "short.npz",
        **{name: array[:4] for name, array in np.load(STORED_BUNDLE / "trace.npz").items()},
    )
    np.savez(tmp_path / "stats.npz", mean=np.zeros(6), std=np.ones(6))
    normalized().save(tmp_path / "stats.pkl")
    make("PPO", policy_kwargs={"activation_fn": nn.ELU}).save(tmp_path / "model.zip")
    seconds = float(os.environ.get("POLICYPORT_FUZZ_SECONDS", "2"))
    code = f"from tests.test_fuzz import *; fuzz({reader!r}, Path({str(tmp_path)!r}), {seconds})"
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    accepted, tried = map(int, result.stdout.split())
    assert 0 < accepted < tried


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x04N"
        + b"\x85" * 200_000
        + b"\x8f(h\x00\x90.",  # a tuple nested until hashing it overflows the stack
        b"\x80\x04}N" + b"2\x86" * 80 + b"Ns.",  # a key of 2**80 leaves
        b"\x80\x04Nr\xff\xff\xff\x7f\x96" + (2**60).to_bytes(8, "little"),  # a huge memo index and byte array
        pickle.dumps([[[]]] * 3)[:-1],
    ],
    ids=["deep", "wide", "huge", "cut"],
)
def test_a_pickle_that_would_exhaust_the_machine_is_refused(data, tmp_path):
    from policyport.steps.normalizer_files import read_normalizer

    (tmp_path / "vecnormalize.pkl").write_bytes(data)
    with pytest.raises(policyport.InputError, match="damaged"):
        read_normalizer(tmp_path / "vecnormalize.pkl", trust=False)
