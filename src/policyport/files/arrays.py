"""Reading and writing .npz files, traces among them, within the limits and without pickles."""

import math
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.signature import EPISODE_START, Role, Signature, TensorSpec, default_names
from policyport.contract.spaces import Space, box, leaves
from policyport.contract.trace import Arrays, Trace
from policyport.contract.values import as_rows
from policyport.files.reading import open_archive

_SCORES = "scores/"
# Steps with real noise stand apart, since a policy with a deterministic action is read as taking that.
DRAWN = "drawn/"


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with (
        open_archive(path) as archive,
        as_input_error(f"{path} is not a sound .npz file", "Write it again with numpy.savez."),
    ):
        return {member.filename.removesuffix(".npy"): _read(archive, member) for member in archive.infolist()}


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(file)
        # numpy would allocate whatever the header claims before it notices.
        if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
            raise ValueError(f"{member.filename} is shorter than its header says")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Like numpy.savez, but for any name, and with the same bytes every time."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                npy.write_array(file, np.asarray(array), allow_pickle=False)


def write_trace(path: Path, trace: Trace) -> None:
    drawn = _to_arrays(trace.drawn) if trace.drawn else {}
    write_arrays(path, _to_arrays(trace) | {DRAWN + name: array for name, array in drawn.items()})


def _to_arrays(trace: Trace) -> Arrays:
    scores = {_SCORES + name: array for name, array in trace.scores.items()}
    return {**trace.inputs, EPISODE_START: trace.episode_start, **trace.outputs, **scores}


@dataclass(frozen=True)
class Recording:
    """The arrays of a trace, read before it is known which policy they must fit."""

    path: Path
    arrays: Arrays

    @classmethod
    def read(cls, path: Path) -> "Recording":
        return cls(path, read_arrays(path))

    def steps(self, signature: Signature, observation_space: Space | None = None) -> Trace:
        """Give the steps of a policy with `signature`. Extra outputs may be absent; absent noise is neutral.

        An observation may be infinite where `observation_space` allows that, and anywhere if none is given.
        """
        drawn = {name.removeprefix(DRAWN): x for name, x in self.arrays.items() if name.startswith(DRAWN)}
        try:
            trace = _from_arrays(self.arrays, signature, observation_space)
            if EPISODE_START not in drawn:
                return trace
            return replace(trace, drawn=_from_arrays(drawn, signature, observation_space))
        except InputError as error:
            raise InputError(f"{self.path} is not a trace of this policy: {error}") from error


def read_trace(path: Path, signature: Signature) -> Trace:
    return Recording.read(path).steps(signature)


def _from_arrays(arrays: Arrays, signature: Signature, observation_space: Space | None) -> Trace:
    for prefix, role in (("obs", Role.OBSERVATION), ("action", Role.ACTION)):  # as before any --rename
        specs = signature.having(role)
        plain = dict(zip(default_names(prefix, (spec.path for spec in specs)), specs, strict=True))
        arrays = {spec.name: arrays[name] for name, spec in plain.items() if name in arrays} | arrays
    start = TensorSpec(EPISODE_START, Role.EXTRA, "bool", ())
    needed = [start, *(spec for spec in signature.step_inputs if not spec.noise)]
    needed += signature.having(Role.ACTION) or signature.step_outputs
    if missing := [spec.name for spec in needed if spec.name not in arrays]:
        raise InputError(f"it lacks {', '.join(missing)}, and holds {', '.join(arrays) or 'nothing'}.")
    episode_start = as_rows(start, arrays[EPISODE_START])
    if not len(episode_start) or (signature.state_pairs and not episode_start[0]):
        raise InputError("its first step must start an episode.")
    for spec in signature.having(Role.NOISE):
        arrays.setdefault(spec.name, spec.zeros(len(episode_start)) + np.float32(spec.neutral))
    known = leaves(observation_space) if observation_space else {}
    floats = [spec for spec in signature.having(Role.OBSERVATION) if spec.dtype == "float32"]
    bounds = {spec: known.get(spec.path) or box(()) for spec in floats}
    inputs, outputs = (
        {
            spec.name: as_rows(spec, arrays[spec.name], bounds.get(spec))
            for spec in side
            if spec.name in arrays
        }
        for side in (signature.step_inputs, signature.step_outputs)
    )
    if any(len(array) != len(episode_start) for array in (inputs | outputs).values()):
        raise InputError(f"its arrays differ in length from {EPISODE_START}.")
    scores = {name: arrays[_SCORES + name] for name in outputs if _SCORES + name in arrays}
    for name, array in scores.items():
        if array.dtype.kind != "f" or array.shape[:-1] != outputs[name].shape or not array.size:
            raise InputError(f"the scores of {name} do not fit it.")
    unrounded = {spec.name: arrays[spec.name] for spec in floats if arrays[spec.name].dtype == np.float64}
    return Trace(inputs, episode_start, outputs, scores, unrounded=unrounded)
