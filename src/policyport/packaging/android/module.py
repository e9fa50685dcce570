"""The module's folder while it is being written, with what each back end and its self-test add to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from policyport._version import __version__
from policyport.bundle.reading import Bundle
from policyport.contract.errors import as_input_error
from policyport.contract.manifest import Manifest
from policyport.contract.targets import TFLITE, C
from policyport.contract.training import ACT, STEP, TRAIN_FOLDER
from policyport.files.reading import read_json
from policyport.packaging.android.tensors import struct_dtype
from policyport.packaging.base import c_suffixes, copy_file, write_file
from policyport.packaging.self_test import record
from policyport.targets.c.text import check_prefix
from policyport.templating import render

_MOST_BYTES = 2**19  # of a self-test's recording


@dataclass(frozen=True)
class Module:
    bundle: Bundle
    folder: Path
    package: str

    @property
    def package_path(self) -> str:
        return self.package.replace(".", "/")

    @property
    def training_programs(self) -> tuple[str, ...]:
        return () if self.bundle.manifest.training is None else (ACT, STEP)

    def write(self, path: str, /, **parts: object) -> None:
        """Fill in the template that is named like the last part of `path`."""
        shared = {"package": self.package, "package_path": self.package_path, "version": __version__}
        write_file(self.folder / path, render(__package__, Path(path).name, **shared, **parts))

    def write_class(self, name: str, source_set: str = "main", /, **parts: object) -> None:
        self.write(f"src/{source_set}/java/{self.package_path}/{name}.java", **parts)

    def copy(self, name: str, folder: str) -> None:
        copy_file(self.bundle, name, self.folder / "src/main" / folder / Path(name).name)


def _add_jni(module: Module) -> None:
    library, training = module.package.replace(".", "_"), module.training_programs
    for stem in (f"{C.path}/policy", *(f"{TRAIN_FOLDER}/{name}" for name in training)):
        for suffix in c_suffixes(module.bundle, stem):
            module.copy(f"{stem}{suffix}", "cpp")
    module.write(
        "src/main/cpp/policy_jni.c",
        prefix=check_prefix(module.bundle.manifest.targets["c"].settings.get("prefix", "")),
        training_prefixes={name: check_prefix(_prefix_of(module.bundle, name)) for name in training},
    )
    module.write("src/main/cpp/CMakeLists.txt", library=library, programs=("policy", *training))
    recording = file_for(module.bundle.manifest, "c")
    module.write_class("NativeBackend", library=library, programs=("policy", *training), recording=recording)


def _prefix_of(bundle: Bundle, program: str) -> str:
    file = bundle.folder / TRAIN_FOLDER / f"{program}.json"
    with as_input_error(f"{file} names no prefix", "Export the policy again."):
        return read_json(file)["prefix"]


def _add_litert(module: Module) -> None:
    for name in (TFLITE.path, *(f"{TRAIN_FOLDER}/{x}.tflite" for x in module.training_programs)):
        module.copy(name, f"assets/{module.package_path}")
    module.write_class("LiteRtBackend", recording=file_for(module.bundle.manifest, "tflite"))


class Backend(NamedTuple):
    target: str
    add: Callable[[Module], None]
    expression: str  # that makes one in Java


BACKENDS = {
    "jni": Backend("c", _add_jni, "new NativeBackend()"),
    "litert": Backend("tflite", _add_litert, "new LiteRtBackend(context)"),
}


def file_for(manifest: Manifest, target: str) -> str:
    """Name a target's recording. Those in float32 share one, and each in lower precision has its own."""
    return f"self_test_{target}.bin" if target in manifest.reduced else "self_test.bin"


def recorded_steps(bundle: Bundle, target: str) -> tuple[int, bytes]:
    """Give the number of steps, and the file.

    That starts with the number, and with how many choices may differ. Then for each step it says whether that
    starts an episode, and gives its inputs and its bounds.
    """
    signature = bundle.manifest.signature
    values = sum(math.prod(spec.shape) for spec in signature.step_outputs)
    layout = np.dtype(
        [("start", "u1"), ("inputs", struct_dtype(signature.step_inputs)), ("bounds", ">f8", (values, 2))]
    )
    recording = record(bundle, target, _MOST_BYTES // layout.itemsize)
    count = len(recording.steps)
    records = np.zeros(count, layout)
    records["start"] = recording.steps.episode_start
    for name, array in recording.steps.inputs.items():
        records["inputs"][name] = array
    records["bounds"] = np.concatenate([x.reshape(count, -1, 2) for x in recording.bounds.values()], axis=1)
    return count, np.array([count, recording.spare_choices], ">i4").tobytes() + records.tobytes()
