"""The exact list of what an inert pickle may be turned back into."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.limits import MAX_NESTING
from policyport.extras import require
from policyport.files.pickles import Inert

Build = Callable[[Any, Callable[[Any], Any]], Any]  # from an inert call, and what revives its parts
_MAX_VALUES = 1_000_000
_ACTOR_CRITICS = ("ActorCriticPolicy", "ActorCriticCnnPolicy", "MultiInputActorCriticPolicy")
_VARIANTS = ("CnnPolicy", "MultiInputPolicy")
_CLASSES = {
    "stable_baselines3.common.policies": _ACTOR_CRITICS,
    "stable_baselines3.dqn.policies": ("DQNPolicy", *_VARIANTS),
    "stable_baselines3.sac.policies": ("SACPolicy", *_VARIANTS),
    "stable_baselines3.td3.policies": ("TD3Policy", *_VARIANTS),
    "sb3_contrib.tqc.policies": ("TQCPolicy", *_VARIANTS),
    "sb3_contrib.qrdqn.policies": ("QRDQNPolicy", *_VARIANTS),
    "sb3_contrib.crossq.policies": ("CrossQPolicy",),
    "sb3_contrib.ars.policies": ("ARSPolicy", "ARSLinearPolicy"),
    "sb3_contrib.common.maskable.policies": tuple(f"Maskable{name}" for name in _ACTOR_CRITICS),
    "sb3_contrib.common.recurrent.policies": tuple(f"Recurrent{name}" for name in _ACTOR_CRITICS),
    "stable_baselines3.common.torch_layers": ("FlattenExtractor", "NatureCNN", "CombinedExtractor"),
    "torch.nn.modules.linear": ("Identity",),
    "torch.nn.modules.activation": (
        *("ReLU", "ReLU6", "LeakyReLU", "PReLU", "RReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish"),
        *("Tanh", "Sigmoid", "LogSigmoid", "Softplus", "Softsign", "Softmax", "Hardtanh", "Hardswish"),
        *("Hardsigmoid", "Tanhshrink", "Softshrink", "Hardshrink"),
    ),
}
_SPACES = {
    "box.Box": lambda s, f: s.Box(f("low"), f("high"), dtype=f("dtype")),
    "discrete.Discrete": lambda s, f: s.Discrete(int(f("n")), start=int(f("start"))),
    "multi_discrete.MultiDiscrete": lambda s, f: _multi_discrete(s, f("nvec"), f("start")),
    "multi_binary.MultiBinary": lambda s, f: s.MultiBinary(f("n")),
    "tuple.Tuple": lambda s, f: s.Tuple(f("spaces")),
    # As pairs, which keeps the order in which the network met the keys. A dict would be sorted.
    "dict.Dict": lambda s, f: s.Dict(list(f("spaces").items())),
}


class NotAllowed(InputError):
    """A pickle names something that is not on the list."""

    names = ""


def revive(value: Any, what: str, more: Mapping[str, Build] | None = None) -> Any:
    """Return `value` with real arrays, spaces and classes for its inert parts.

    `what` names it in a refusal. `more` turns a framework's own records into plain data, by their names.
    """
    reviver = _Reviver({**_DATA, **(more or {})})
    result = reviver(value, 0)
    if names := ", ".join(reviver.refused):
        error = NotAllowed(
            f"{what} needs code that policyport does not run on its own: {names}. "
            "If you trust where this file came from, pass --trust."
        )
        error.names = names
        raise error
    return result


class _Reviver:
    def __init__(self, data: Mapping[str, Build]) -> None:
        self._data = data
        self.refused: dict[str, None] = {}
        self._count = 0

    def __call__(self, value: Any, depth: int) -> Any:
        self._count += 1
        if depth > MAX_NESTING or self._count > _MAX_VALUES:
            raise ValueError(f"it is over the limit of {MAX_NESTING} levels or {_MAX_VALUES:,} values")
        if isinstance(value, dict):
            return {self(key, depth + 1): self(item, depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple, set, frozenset)):
            return type(value)(self(item, depth + 1) for item in value)
        return self._inert(value, lambda part: self(part, depth + 1)) if isinstance(value, Inert) else value

    def _inert(self, value: Inert, inner: Callable[[Any], Any]) -> Any:
        module, _, name = value.name.rpartition(".")
        if value.arguments is None and name in _CLASSES.get(module, ()):
            return getattr(require(module, "sb3"), name)
        package, _, space = value.name.partition(".spaces.")
        if value.arguments is not None and package in ("gym", "gymnasium") and space in _SPACES:
            fields = {"start": 0, **value.state}  # only those that are asked for get revived
            return _SPACES[space](importlib.import_module("gymnasium.spaces"), lambda key: inner(fields[key]))
        build = self._data.get(value.name.replace("numpy._core.", "numpy.core."))
        if build and value.arguments is not None:
            return build(value, inner)
        self.refused[_label(value)] = None
        return None


def _label(value: Inert) -> str:
    # cloudpickle stores a class from the training script by its code, and its name among the arguments.
    is_class = value.name.endswith("._make_skeleton_class")
    if is_class and value.arguments and isinstance(value.arguments[1], str):
        return f"the class {value.arguments[1]}"
    return "a function" if "cloudpickle" in value.name.split(".") else value.name


def _multi_discrete(spaces: Any, nvec: np.ndarray, start: Any) -> Any:
    return spaces.MultiDiscrete(nvec, start=start) if np.any(start) else spaces.MultiDiscrete(nvec)


def _dtype(value: Any, inner: Callable[[Any], Any]) -> np.dtype:
    code, order = value.arguments[0], value.state[1]
    if code not in ("b1", "f2", "f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))):
        raise ValueError(f"it holds an array of type {code!r}")
    return np.dtype(code).newbyteorder(order)


def _array(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise TypeError("an array has no type")
    return np.frombuffer(data, dtype).reshape(shape, order=order).astype(dtype.newbyteorder("="))


def _reconstructed(value: Any, inner: Callable[[Any], Any]) -> np.ndarray:
    _, shape, dtype, fortran, data = inner(value.state)
    return _array(data, dtype, shape, "F" if fortran else "C")


_DATA: dict[str, Build] = {
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": _reconstructed,
    "numpy.core.numeric._frombuffer": lambda value, inner: _array(*inner(value.arguments)),
    "numpy.core.multiarray.scalar": lambda value, inner: _array(*inner((*value.arguments[::-1], ())))[()],
    "collections.OrderedDict": lambda value, inner: inner(dict(*value.arguments) | value.items),
    "builtins.set": lambda value, inner: set(*inner(value.arguments)),
    "_codecs.encode": lambda value, inner: value.arguments[0].encode("latin1"),  # bytes, in protocol 2
}
