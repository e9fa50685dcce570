"""The registry of targets. It names its modules as text, so that any layer can read it and import nothing."""

from collections.abc import Iterable
from dataclasses import dataclass

from policyport.contract.errors import InputError

WEIGHTS_SUFFIX = ".c.weights"  # of the binary file beside a large C source


@dataclass(frozen=True)
class Target:
    name: str
    path: str  # its file or folder in a bundle
    program_suffixes: tuple[str, ...]  # those of its files or folders in train/
    writer: str  # the module with `write` and `write_program`
    runner: str  # the module with `open_policy` and `open_program`
    extra: str  # the extra that installs what those need, if they need any
    platform: str  # the Open Inference Protocol's name for it, or else for the ONNX graph that it comes from
    takes_precision: bool = False  # then its writer also has `size`


ONNX = Target(
    name="onnx",
    path="policy.onnx",
    program_suffixes=(".onnx",),
    writer="policyport.targets.onnx",
    runner="policyport.runtime.onnx",
    extra="",
    platform="onnx_onnxv1",
)
TFLITE = Target(
    name="tflite",
    path="policy.tflite",
    program_suffixes=(".tflite",),
    writer="policyport.targets.tflite",
    runner="policyport.runtime.tflite",
    extra="tflite",
    platform=ONNX.platform,
    takes_precision=True,
)
SAVEDMODEL = Target(
    name="savedmodel",
    path="saved_model",
    program_suffixes=("",),
    writer="policyport.targets.savedmodel",
    runner="policyport.runtime.savedmodel",
    extra="tf",
    platform="tensorflow_savedmodel",
)
C = Target(
    name="c",
    path="c",
    program_suffixes=(".c", ".h", ".json", WEIGHTS_SUFFIX),
    writer="policyport.targets.c",
    runner="policyport.runtime.c",
    extra="",
    platform=ONNX.platform,
    takes_precision=True,
)
WASM = Target(
    name="wasm",
    path="wasm",
    program_suffixes=(".wasm", ".wasm.json"),
    writer="policyport.targets.wasm",
    runner="policyport.runtime.wasm",
    extra="wasm",
    platform=ONNX.platform,
    takes_precision=True,
)
TARGETS = {target.name: target for target in (ONNX, TFLITE, SAVEDMODEL, C, WASM)}


def target_named(name: str) -> Target:
    """Look up a target. Raises InputError, which lists the known ones, for any other name."""
    if name not in TARGETS:
        raise InputError(f"Unknown target {name}. Choose from: {', '.join(TARGETS)}.")
    return TARGETS[name]


def target_names(names: str | Iterable[str]) -> list[str]:
    """Read a list of targets, or one text with commas, into distinct names in the registry's order."""
    given = (names if isinstance(names, str) else ",".join(names)).lower().split(",")
    chosen = {target_named(name.strip()) for name in given if name.strip()}
    return [name for name, target in TARGETS.items() if target in chosen]
