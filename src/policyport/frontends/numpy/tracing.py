"""Running a function of numpy arrays on the tensors of a graph."""

import dis
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

import policyport.frontends.numpy.functions  # noqa: F401  (it gives Traced its functions)
from policyport.contract import spaces
from policyport.contract.errors import first_line
from policyport.frontends import trees
from policyport.frontends.numpy import opencv
from policyport.frontends.numpy.array import (
    PastTheEnd,
    Traced,
    UntraceableError,
    all_traced,
    find_traced,
    moved,
)
from policyport.frontends.patches import Patch, patched
from policyport.frontends.purity.values import SEQUENCES
from policyport.frontends.purity.watching import is_library, place_of
from policyport.frontends.ways import is_on_purpose

_NUMPY_TYPES = (np.float32, np.float64, np.int32, np.int64, np.uint8)
_CONVERSIONS = (np.array, np.asarray)
_LIBRARIES = ("numpy", "policyport", "onnx", "onnx_ir", "google", "ml_dtypes", "typing", "functools")
_OF_LISTS = (
    "mean",
    "median",
    "sum",
    "max",
    "min",
    "amax",
    "amin",
    "std",
    "var",
    "prod",
    "average",
    "ravel",
    "clip",
)
_LOOKING_UP = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_MATH = {
    **{name: name for name in ("sin", "cos", "tan", "tanh", "exp", "sqrt", "fabs", "log", "hypot")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2")},
    **{name: name for name in ("radians", "degrees")},
    "pow": "power",
}


def trace_numpy(function: Callable[[Any], Any], tensors: Any, patches: Sequence[Patch] = ()) -> Any:
    """Call `function` with one row of the nested `tensors`. Returns its nested result, as tensors.

    Raises:
        UntraceableError: It names the line that a graph cannot follow.
    """
    given = trees.map_arrays(lambda tensor: Traced(tensor, tensor.dtype), tensors)
    anchor = next(iter(trees.arrays(given).values()))

    def as_tensors(result: Any) -> Any:
        if isinstance(result, (dict, tuple)):
            parts = {key: as_tensors(part) for key, part in (trees.children(result) or {}).items()}
            return parts if isinstance(result, dict) else tuple(parts.values())
        array = anchor.like(result)
        return array.tensor.astype(spaces.contract_dtype(array.dtype))

    try:
        with (
            patched(*_numpy_patches(anchor), *_math_patches(), *_opencv_patches(), *patches),
            _new_arrays_traced(anchor),
            np.errstate(all="ignore"),
        ):
            result = function(given)
        return as_tensors(result)
    except Exception as error:
        failure = UntraceableError(located(error))
        failure.is_on_purpose = is_on_purpose(error) or isinstance(error, PastTheEnd)
        raise failure from error


def located(error: Exception) -> str:
    """Say what went wrong, and in which line of the user's code."""
    cause = error.__cause__ if isinstance(error.__cause__, UntraceableError) else error
    problem = str(cause) if isinstance(cause, UntraceableError) else first_line(cause)
    steps = [step for step in traceback.walk_tb(error.__traceback__) if not _is_library(step[0])]
    if not steps:
        return problem
    (frame,) = traceback.StackSummary.extract(steps[-1:])
    return f"{problem}, at {frame.filename}:{frame.lineno}" + (f": {frame.line}" if frame.line else "")


class _AsNumber(type):
    """Makes a stand-in for `float`, `int` or a type of numpy's that leaves a traced value in the graph."""

    dtype: np.dtype  # so that numpy still takes the stand-in for a type
    real: type

    def __call__(cls, value: Any = 0, *more: Any) -> Any:
        if (anchor := find_traced(value)) is None:
            return cls.real(value, *more)
        return (anchor.like(value) if issubclass(cls.real, np.generic) else anchor.item()).astype(cls.dtype)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real)


def traceable(function: Any) -> Any:
    """Give what stands for `function` in a trace, which differs for `float` or `np.float32`, for example."""
    if function in (float, int) or function in _NUMPY_TYPES:
        return _AsNumber(function.__name__, (), {"dtype": np.dtype(function), "real": function})
    return getattr(np, function.__name__) if function in _CONVERSIONS else function


class _Numpy:
    """Stands for numpy in a module of the user's. Its own types cannot be replaced for the whole process."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(np, name)
        return traceable(value) if isinstance(value, type) else value


def _is_instance(value: Any, kinds: Any) -> bool:
    """A traced value is what numpy would have in its place."""
    return isinstance(np.zeros(value.shape, value.dtype)[()] if isinstance(value, Traced) else value, kinds)


@contextmanager
def numbers_traced_in(functions: Iterable[Any]) -> Iterator[None]:
    """Let `isinstance` and the types of numbers take traced values, in the modules of `functions`."""
    stand_ins = {"isinstance": _is_instance, "float": traceable(float), "int": traceable(int)}
    with ExitStack() as undo:
        for names in (function.__globals__ for function in functions):
            for name in stand_ins.keys() - names.keys():
                names[name] = stand_ins[name]
                undo.callback(names.pop, name)
            is_users = not is_library(names.get("__name__", ""))
            for name in [name for name, value in names.items() if value is np and is_users]:
                names[name] = _Numpy()
                undo.callback(names.__setitem__, name, np)
        yield


def if_traced(owner: Any, name: str, stand_in: Callable[..., Any]) -> Patch:
    """Replace a library's function for those calls that pass it a traced array."""
    original = getattr(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        is_traced = any(isinstance(leaf, Traced) for leaf in _leaves([*args, *kwargs.values()]))
        return (stand_in if is_traced else original)(*args, **kwargs)

    return Patch(owner, name, either)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, *SEQUENCES)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _is_library(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def _numpy_patches(anchor: Traced) -> Iterator[Patch]:
    """These functions make arrays without asking their arguments how."""

    def converted(value: Any, dtype: Any = None, copy: bool | None = None) -> Traced:
        (array,) = all_traced([value])
        return (
            array.astype(dtype or array.dtype)
            if copy or np.dtype(dtype or array.dtype) != array.dtype
            else array
        )

    def of_a_list(function: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        return function(anchor.like(value), *args, **kwargs)

    yield if_traced(np, "array", lambda value, dtype=None, copy=True: converted(value, dtype, copy))
    for name in ("asarray", "asanyarray", "ascontiguousarray"):
        yield if_traced(np, name, converted)
    for name in _OF_LISTS:
        yield if_traced(np, name, partial(of_a_list, getattr(np, name)))
    for name in ("r_", "c_"):
        yield Patch(np, name, _Joining(getattr(np, name)))


class _Joining:
    """Stands for `np.r_` or `np.c_`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        if find_traced(key) is None:
            return self._real[key]
        items = key if isinstance(key, tuple) else (key,)
        pairs = zip(items, all_traced(items), strict=True)
        dtype = np.result_type(*(x if isinstance(x, (int, float)) else traced.dtype for x, traced in pairs))
        return moved(lambda parts: self._real[tuple(parts)], items).astype(dtype)


@contextmanager
def _new_arrays_traced(anchor: Traced) -> Iterator[None]:
    """Let the user's code fill what `np.zeros` and its like make with traced values.

    Compiled code, such as a generator's, calls these under the user's frame too, and would crash on anything
    but an array. So only what the user's own instruction looks up is replaced.
    """
    thread, real = threading.get_ident(), type(np)

    def stand_in(name: str, make: Any) -> property:
        def fillable(*args: Any, **kwargs: Any) -> Any:
            array = make(*args, **kwargs)
            return anchor.like(array) if array.size else array

        def look_up(_: object) -> Any:
            frame: Any = sys._getframe(1)
            frame = frame.f_back if frame.f_code is _Numpy.__getattr__.__code__ else frame
            code, offset = place_of(frame)
            is_named = name in code.co_names and dis.opname[code.co_code[offset]] in _LOOKING_UP
            is_users = is_named and not _is_library(frame) and threading.get_ident() == thread
            return fillable if is_users else vars(np)[name]

        return property(look_up)

    makers = {"zeros": np.zeros, "empty": np.zeros, "ones": np.ones, "full": np.full}
    np.__class__ = type("module", (ModuleType,), {x: stand_in(x, make) for x, make in makers.items()})
    try:
        yield
    finally:
        np.__class__ = real


def _math_patches() -> Iterator[Patch]:
    def of_numbers(function: Any, *numbers: Any) -> Any:
        if len(numbers) != function.nin:
            raise UntraceableError(f"math's {function.__name__} of {len(numbers)} numbers cannot be traced")
        return function(*(x.item().astype(float) if isinstance(x, Traced) else x for x in numbers))

    for name, numpys in _MATH.items():
        yield if_traced(math, name, partial(of_numbers, getattr(np, numpys)))


def _opencv_patches() -> Iterator[Patch]:
    if cv2 := sys.modules.get("cv2"):
        yield if_traced(cv2, "resize", opencv.resize)
        yield if_traced(cv2, "cvtColor", opencv.cvt_color)
