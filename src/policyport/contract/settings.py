"""The names of facts, which the user gives with `--set name=value`, and how each value is read."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.spaces import Box

T = TypeVar("T")
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    example: str  # of a value, as it is typed
    parse: Callable[[Any], T]  # takes the typed text, or the value itself
    meaning: str = ""  # for a question, in words that can follow its name

    def read(self, settings: Settings) -> T | None:
        if self.name not in settings:
            return None
        value = settings[self.name]
        with as_input_error(f"--set {self.name}={value} cannot be read", f"Write it like {self}."):
            if value is None or (isinstance(value, str) and not value.strip()):
                raise ValueError("it is empty")
            return self.parse(value)

    def __str__(self) -> str:
        return f"--set {self.name}={self.example}"


def refuse_unknown(settings: Settings, known: Iterable[Setting[Any]], subject: str) -> None:
    taken = sorted({setting.name for setting in known})
    if unknown := [str(name) for name in settings if name not in taken]:
        raise InputError(
            f"Unknown setting {', '.join(unknown)}. For {subject}, --set takes: {', '.join(taken)}."
        )


def text(value: Any) -> str:
    return str(value).strip()


def numbers(value: Any) -> np.ndarray:
    if isinstance(value, str):
        value = ast.literal_eval(re.sub(r"\binf\b", "1e999", value.strip()))
    return np.asarray(value, float)


def bounds(value: Any) -> tuple[np.ndarray, np.ndarray]:
    low, high = (np.asarray(x, float) for x in value) if isinstance(value, (tuple, list)) else numbers(value)
    if not np.all(low < high):
        raise ValueError("the low bound comes first, and must be below the high one")
    return np.asarray(low), np.asarray(high)


def lengths(value: Any) -> tuple[int, ...]:
    given = numbers(value).ravel()
    if not given.size or (given < 1).any() or (given % 1).any():
        raise ValueError("each length must be a whole number above zero")
    return tuple(map(int, given))


def count(value: Any) -> int:
    (number,) = lengths(value)
    if number >= 2**31 - 1:
        raise ValueError("it must be below two billion")
    return number


def names(value: Any) -> tuple[str, ...]:
    """One name, or several with commas between. Of a class or a function, only its own name counts."""
    if not isinstance(value, Iterable):
        raise ValueError(f"{value} is no name")
    parts = value.strip(" []").split(",") if isinstance(value, str) else value
    bare = ((part or "").strip(" '\"()").lower() for part in parts)
    return tuple(name.rpartition(".")[2] or name for name in bare) or ("",)


def flag(value: Any) -> bool:
    spelled = str(value).strip().lower()
    if spelled not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError(f"{value!r} is neither true nor false")
    return spelled in ("true", "yes", "1")


def positive(value: Any) -> float:
    if not float(value) > 0:
        raise ValueError("it must be above zero")
    return float(value)


def finite(value: Any) -> float:
    if not np.isfinite(float(value)):
        raise ValueError("it must be a finite number")
    return float(value)


def file_or_none(value: Any) -> Path | Literal[False]:
    is_none = value is False or (isinstance(value, str) and value.strip().lower() == "none")
    return False if is_none else Path(value)


def class_name(value: str) -> str:
    return re.split(r"[.:]", value)[-1]


def one_of(*choices: str, suffix: str = "") -> Callable[[Any], str]:
    """A choice may also be written as its class, with the module before it and `suffix` after."""

    def parse(value: Any) -> str:
        if (choice := class_name(text(value)).removesuffix(suffix).lower()) not in choices:
            raise ValueError(f"{value!r} is none of {', '.join(choices)}")
        return choice

    return parse


def by_name(parse: Callable[[Any], T]) -> Callable[[Any], dict[str, T]]:
    """Read numbers by name, as in `joints:17,camera:3x32x32`, or `none`."""

    def parse_each(value: Any) -> dict[str, T]:
        if isinstance(value, str):
            bare = re.sub(r"[\"']", "", value).strip(" {}")
            entries = [] if bare.lower() == "none" else re.split(r",\s*(?=[^,]*[:=])", bare)
            value = {name: part.replace("x", ",") for name, part in (re.split("[:=]", x) for x in entries)}
        return {text(name): parse(part) for name, part in value.items()}

    return parse_each


shapes = by_name(lengths)


def all_or_by_name(parse: Callable[[Any], T]) -> Callable[[Any], dict[str, T]]:
    """Read values by name, or else one for all, which stands under the empty name."""

    def parse_either(value: Any) -> dict[str, T]:
        has_names = isinstance(value, Mapping) or (isinstance(value, str) and re.search("[:=]", value))
        return by_name(parse)(value) if has_names else {"": parse(value)}

    return parse_either


def joint_list(value: Any) -> tuple[str, ...]:
    """Read names with commas between, also as Python prints a list of them."""
    parts = value.strip().strip("[]()").split(",") if isinstance(value, str) else value
    joints = tuple(name for part in parts if (name := text(part).strip("'\"")))
    if not joints or len(set(joints)) < len(joints):
        raise ValueError("each joint must stand in it once")
    return joints


def not_negative(value: Any) -> float:
    if not 0 <= float(value) < np.inf:
        raise ValueError("it must be zero or above")
    return float(value)


def action_box(shape: tuple[int, ...], given: tuple[Any, Any]) -> Box:
    try:
        low, high = (np.broadcast_to(x, shape) for x in given)
    except ValueError:
        fix = "Give two numbers, or two arrays of that shape."
        raise InputError(f"action_bounds do not fit the action's shape, {shape}. {fix}") from None
    return spaces.box(shape, "float32", low, high)


YES_OR_NO = ("true", "false")
NORMALIZER = Setting(
    "normalizer",
    "stats.npz, or none",
    file_or_none,
    "the statistics that normalised observations in training, if any did",
)
OBSERVATION_BOUNDS = Setting("observation_bounds", "0,1000", bounds, "where observations lie")
IGNORE_BOUNDS = Setting(
    "ignore_bounds", "true", flag, "whether --env differs from training only in the bounds that it declares"
)
ANY_TIE_ORDER = Setting("any_tie_order", "true", flag, "whether equal values may come in any order")
MAX_ITERATIONS = Setting(
    "max_iterations", "64", count, "the most iterations of a loop that has no bound of its own"
)
PLAIN_STEPPING = Setting(
    "plain_stepping",
    "true",
    flag,
    "whether your wrappers' own step and reset never change what passes through",
)
WRAPPER_MEMORY = Setting(
    "wrapper_memory",
    "saved",
    one_of("saved", "zeros"),
    "whether an episode starts from a wrapper's memory as it is now (saved), or from zeros",
)
ACTION = Setting("action", "NAME", text, "which of the network's outputs is the action")
ACTION_BOUNDS = Setting("action_bounds", "-2,2", bounds, "the low and the high bound of the action")
ACTION_BRANCHES = Setting("action_branches", "3,2", lengths, "how many choices each part of the action has")
CHUNK_STEPS = Setting(
    "chunk_steps", "8", count, "how many actions of a planned chunk are played before the next is planned"
)
ENSEMBLE = Setting(
    "ensemble",
    "0.01",
    finite,
    "the m with which overlapping chunks are averaged, the i-th oldest by exp(-m i)",
)
ADD_ACTION_START = Setting(
    "add_action_start", "true", flag, "whether to add the start of the action's space to each choice"
)
AGENT = Setting("agent", "player_1", text, "the agent to export")
ACTIVATION = Setting("activation", "elu", names, "the function after each hidden layer")
OBSERVATION_GROUPS = Setting(
    "observation_groups", "joints:17,camera:3x32x32", shapes, "the shape of each part of the observation"
)
CLIP_OBSERVATIONS = Setting(
    "clip_observations", "5", positive, "the limit to which observations are clipped, or inf for none"
)
STD_TYPE = Setting(
    "noise_std_type", "log", one_of("scalar", "log"), "whether the network gives the std (scalar) or its log"
)
STOCK_CLASS = Setting(
    "stock_class", "true", flag, "whether a class of your own computes just what the framework's does"
)
UNUSED_OPTIONS = Setting(
    "unused_options",
    "dropout,lr_decay",
    lambda value: tuple(map(text, value.split(",") if isinstance(value, str) else value)),
    "the unknown keys of the config that do not change the action",
)
PERIOD = Setting("period", "0.02", positive, "the seconds between two steps of the controller")
TERM_SIZES = Setting("term_sizes", "height_scan:187", shapes, "the size of each term of the observation")
TERM_SCALES = Setting(
    "term_scales", "height_scan:0.2", by_name(numbers), "the scale of each term that has one"
)
TERM_CLIPS = Setting(
    "term_clips", "height_scan:-1,1", by_name(bounds), "the bounds of each term that is clipped"
)
TERM_HISTORY = Setting(
    "term_history", "joint_vel:3", shapes, "the steps of history of each term that has some"
)
JOINT_NAMES = Setting(
    "joint_names", "hip,knee,ankle", joint_list, "all the robot's joints, in the simulator's order"
)
DRIVEN_JOINTS = Setting("driven_joints", "hip,knee", joint_list, "the joints that the action drives")
STILL_BELOW = Setting(
    "still_below", "0.1", not_negative, "the length of the command under which the gait's phase is zero"
)
TARGET_LIMITS = Setting(
    "target_limits",
    "knee:0,2.4",
    all_or_by_name(bounds),
    "bounds on the joints' targets: one pair for all but wheels, or a pair by joint",
)
MAX_TARGET_CHANGE = Setting(
    "max_target_change",
    "0.2",
    all_or_by_name(lambda value: finite(positive(value))),
    "how far a target may move in one step: one number for all but wheels, or a number by joint",
)
KEYWORD_FACTS = ("normalizer", "context", "return_scale")  # which have options of their own too
FOR_EVERY_POLICY: tuple[Setting[Any], ...] = (
    NORMALIZER,
    OBSERVATION_BOUNDS,
    IGNORE_BOUNDS,
    PLAIN_STEPPING,
    WRAPPER_MEMORY,
    ANY_TIE_ORDER,
    MAX_ITERATIONS,
)
FOR_CONTROLLERS: tuple[Setting[Any], ...] = (
    PERIOD,
    TERM_SIZES,
    TERM_SCALES,
    TERM_CLIPS,
    TERM_HISTORY,
    JOINT_NAMES,
    DRIVEN_JOINTS,
    STILL_BELOW,
    TARGET_LIMITS,
    MAX_TARGET_CHANGE,
)
FOR_ROBOTS = (ACTIVATION, ACTION_BOUNDS, CLIP_OBSERVATIONS)
FOR_BARE_NETWORKS = (ACTION, ACTION_BOUNDS, ACTION_BRANCHES, CHUNK_STEPS, ENSEMBLE)
