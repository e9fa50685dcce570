"""Watching the Python that a forward pass runs, for what a trace of its tensors cannot show."""

import datetime
import dis
import gc
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

_NOT_THE_POLICY = {
    "torch",
    "policyport",
    "numpy",
    "sympy",
    "onnxscript",
    "optree",
    "typing_extensions",
    *sys.stdlib_module_names,
}
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]
_CLOCKS = (time, time.time, time.monotonic, time.perf_counter, datetime, datetime.datetime)
_HANDLERS = {"PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"}


@dataclass
class Watch:
    """What the policy's own code, or its RL framework's, did."""

    ran: dict[CodeType, dict[str, Any]] = field(default_factory=dict)  # each function, with its globals
    errors: dict[str, BaseException] = field(default_factory=dict)  # by the place that each passed through
    draws_from_system: bool = False  # as a new generator without a seed does

    @property
    def can_swallow_errors(self) -> bool:
        return any(step.opname in _HANDLERS for code in self.ran for step in dis.get_instructions(code))

    @property
    def reads_clock(self) -> bool:
        named = (names.get(name) for code, names in self.ran.items() for name in code.co_names)
        return any(any(value is clock for clock in _CLOCKS) for value in named)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_name == "getrandbits" and frame.f_globals.get("__name__") == "random":
            self.draws_from_system = True
        if not is_the_policys(frame):
            return None
        self.ran[frame.f_code], frame.f_trace_lines = frame.f_globals, False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            self.errors.setdefault(place_of(frame), argument[1])
        return self._on_event


@contextmanager
def watching() -> Iterator[Watch]:
    watch, earlier, collects = Watch(), sys.gettrace(), gc.isenabled()
    gc.disable()  # other libraries' finalisers and callbacks would pass for the policy's code
    sys.settrace(watch._on_call)
    try:
        yield watch
    finally:
        sys.settrace(earlier)
        if collects:
            gc.enable()


def is_the_policys(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__", "torch")).partition(".")[0]
    return package not in _NOT_THE_POLICY or (package in sys.stdlib_module_names and _is_a_namesake(frame))


def _is_a_namesake(frame: FrameType) -> bool:
    """Whether the code is a user's, in a file that is named like a part of the standard library."""
    return not frame.f_code.co_filename.startswith((_STANDARD_LIBRARY, "<"))


def place_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
