"""The steps that the library's self-test holds, and running it on this machine."""

import ctypes
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from policyport.bundle.reading import Bundle
from policyport.packaging.embedded.library import Library, size_of
from policyport.packaging.self_test import Recording, record
from policyport.runtime.c.compiler import load_library
from policyport.targets.c import text
from policyport.targets.c.structs import Member
from policyport.templating import render
from policyport.verification.report import Check, Mismatch, Report

_MOST_BYTES = 2**13  # of flash, unless the fewest steps take more
_LOCAL_INCLUDE = re.compile(rb'^#include ".*"$', re.MULTILINE)
_CAUSE = "this machine's C compiler, or flags in CC such as -ffast-math, compute differently."


class _Result(ctypes.Structure):
    """`policy_self_test_result` in self_test.h."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("passed", "step", "index")),
        ("output", ctypes.c_char_p),
        *((name, ctypes.c_float) for name in ("value", "low", "high")),
    )


def record_for(bundle: Bundle, library: Library) -> Recording:
    return record(bundle, "c", _MOST_BYTES // (size_of(library.inputs) + 2 * size_of(library.outputs)))


def initializers(recording: Recording, library: Library) -> list[str]:
    """Write each step in C: its inputs, its lowest and highest outputs, and whether it starts an episode."""
    steps = []
    for step, starts in enumerate(recording.steps.episode_start):
        inputs = _struct((x, recording.steps.inputs[x.tensor][step]) for x in library.inputs)
        low = _struct((x, recording.bounds[x.tensor][step, ..., 0]) for x in library.outputs)
        high = _struct((x, recording.bounds[x.tensor][step, ..., 1]) for x in library.outputs)
        line = f"{{{inputs}, {low}, {high}, {int(starts)}}},"
        steps.append("\n     ".join(textwrap.wrap(line, 105, break_on_hyphens=False)))
    return steps


def _struct(values: Iterable[tuple[Member, np.ndarray]]) -> str:
    return _braced(_braced(_literals(member, array)) for member, array in values)


def _literals(member: Member, array: np.ndarray) -> list[str]:
    if member.dtype.kind != "f":  # an infinite bound becomes the type's own
        limits = np.iinfo(np.int32 if member.dtype.kind == "i" else np.uint8)
        array = np.clip(np.asarray(array, float), limits.min, limits.max)
    return [text.literal(value, member.dtype) for value in np.ravel(array)]


def _braced(items: Iterable[str]) -> str:
    return f"{{{', '.join(items)}}}"


def run_here(sources: Path, library: Library, recording: Recording) -> Report:
    """Compile the library's own files with the kernels that a microcontroller gets, and run the self-test."""
    files = (sources / f"{library.stem}{end}" for end in (".c", "_self_test.h", "_self_test.c"))
    code = _LOCAL_INCLUDE.sub(b"", b"".join(file.read_bytes() for file in files))
    whole = render(__package__, "on_host.c", code=code.decode(), pp=library.prefix, PP=library.prefix.upper())
    run = load_library(whole.encode(), sources / f"{library.stem}.c").policyport_run_self_test
    run.restype = _Result
    result, mismatch = run(), None
    if not result.passed:
        output, wanted = f"{result.output.decode()}[{result.index}]", f"{result.low:.7g} to {result.high:.7g}"
        mismatch = Mismatch(result.step, output, wanted, f"{result.value:.7g}", _CAUSE)
    check = Check("the library", "self-test", len(recording.steps), mismatch=mismatch)
    return Report(recording.tolerance, [check])
