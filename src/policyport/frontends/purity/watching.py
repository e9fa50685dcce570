"""Watch the Python that a policy runs, for what a trace of its tensors cannot show."""

import dis
import gc
import inspect
import signal
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

# Their objects change as they trace and log, and hold nothing of the policy's.
OPAQUE_PACKAGES = {"jax", "jaxlib", "tensorflow", "keras", "tf_keras", "absl", "logging", "threading"}
_TENSOR_LIBRARIES = {"torch", "numpy", "flax", "haiku", "equinox", "onnx", "onnx_ir", "onnxscript"}
_THEIR_DEPENDENCIES = {"sympy", "google", "ml_dtypes", "optree", "typing_extensions"}
_NOT_THE_POLICY = {"policyport", *_TENSOR_LIBRARIES, *_THEIR_DEPENDENCIES, *OPAQUE_PACKAGES}
_NOT_THE_POLICY |= sys.stdlib_module_names
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]
_HANDLERS = {"PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"}


class EndlessLoop(BaseException):
    """No `except Exception` of the policy's may catch it."""


def _signal_handlers() -> set[CodeType | None]:
    def code_of(handler: Any) -> CodeType | None:
        if isinstance(handler, partial):
            return code_of(handler.func)
        return getattr(handler if inspect.isroutine(handler) else type(handler).__call__, "__code__", None)

    return {code_of(handler) for handler in map(signal.getsignal, range(1, signal.NSIG)) if callable(handler)}


@dataclass
class Watch:
    """A watch records what the policy's own code, or its RL framework's, did."""

    most_lines: int | None = None
    lines: int = 0
    ran: dict[CodeType, dict[str, Any]] = field(default_factory=dict)  # each function, with its globals
    objects: dict[int, Any] = field(default_factory=dict)  # whose methods ran, by id
    errors: dict[str, BaseException] = field(default_factory=dict)  # by the place that each passed through
    _signal_handlers: set[CodeType | None] = field(default_factory=_signal_handlers)
    _interruption: FrameType | None = None  # of a signal handler that is running

    @property
    def can_swallow_errors(self) -> bool:
        return any(step.opname in _HANDLERS for code in self.ran for step in dis.get_instructions(code))

    def closures(self) -> list[FunctionType]:
        """Find the functions that ran and have variables of their own. A frame does not tell its function."""
        functions = (code for code in self.ran if not code.co_name.endswith(("comp>", "genexpr>")))
        codes = [code for code in functions if set(code.co_freevars) - {"__class__"}]
        return list(filter(inspect.isfunction, gc.get_referrers(*codes))) if codes else []

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._interruption is None and frame.f_code in self._signal_handlers:
            self._interruption = frame
            return self._on_interruption
        if self._interruption or not is_the_policys(frame):
            return None
        self.ran[frame.f_code] = frame.f_globals
        if frame.f_code.co_varnames[:1] == ("self",) and (owner := frame.f_locals.get("self")) is not None:
            self.objects[id(owner)] = owner
        return self._on_event

    def _on_interruption(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Wait for a signal handler to end. It runs in the policy's thread, but is none of its code."""
        if event == "return":
            self._interruption = None
        return self._on_interruption

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            self.errors.setdefault(f"{frame.f_code.co_filename}:{frame.f_lineno}", argument[1])
        self.lines += 1
        if self.most_lines is not None and self.lines > self.most_lines:
            raise EndlessLoop
        return self._on_event


@contextmanager
def watching(most_lines: int | None = None) -> Iterator[Watch]:
    """Watch this thread. Once the policy has run `most_lines`, it is stopped with EndlessLoop."""
    watch, earlier, collects = Watch(most_lines), sys.gettrace(), gc.isenabled()
    gc.disable()  # other libraries' finalisers and callbacks would pass for the policy's code
    sys.settrace(watch._on_call)
    try:
        yield watch
    finally:
        sys.settrace(earlier)
        if collects:
            gc.enable()


def package_of(module_name: Any) -> str:
    return str(module_name).partition(".")[0]


def is_library(module_name: Any) -> bool:
    """Tell whether a module is part of Python, of a tensor library or of policyport."""
    package = package_of(module_name)
    if package in sys.stdlib_module_names:  # a user's file may be named like a part of the standard library
        file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_LIBRARY
        return file.startswith(_STANDARD_LIBRARY)
    return package in _NOT_THE_POLICY


def place_of(frame: FrameType) -> tuple[CodeType, int]:
    """Identify the running instruction. `f_lasti` moves once the interpreter has specialised it."""
    inner = ("CACHE", "CALL") if "PRECALL" in dis.opmap else ("CACHE",)
    offset = frame.f_lasti
    while dis.opname[frame.f_code.co_code[offset]] in inner:
        offset -= 2
    return frame.f_code, offset


def is_the_policys(frame: FrameType) -> bool:
    package = package_of(frame.f_globals.get("__name__", "torch"))
    if package in sys.stdlib_module_names:  # a user's file may be named like a part of the standard library
        return not frame.f_code.co_filename.startswith((_STANDARD_LIBRARY, "<"))
    return package not in _NOT_THE_POLICY
