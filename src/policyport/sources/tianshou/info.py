"""What a network reads from `info`, which a Collector fills from the environment."""

from dataclasses import dataclass
from typing import Any

from policyport.contract.errors import InputError
from policyport.environments import Environment
from policyport.environments.drivers import MASK_KEYS


@dataclass(frozen=True)
class InfoUse:
    mask_key: str | None = None  # becomes the input `action_mask`
    warnings: tuple[str, ...] = ()


class InfoSpy:
    """Stands in for an `info` that holds nothing of what is asked for, and notes what that is."""

    def __init__(self) -> None:
        self.asked: list[str] = []

    def __contains__(self, key: object) -> bool:
        self.asked.append(str(key))
        return False

    def __getitem__(self, key: object) -> Any:
        self.asked.append(str(key))
        raise KeyError(key)

    def __getattr__(self, key: str) -> Any:
        self.asked += [] if key.startswith("_") else [key]
        raise AttributeError(key)

    def __len__(self) -> int:
        return 1  # so that `if info:` goes on to ask

    def is_empty(self, recurse: bool = False) -> bool:
        return False

    def get(self, key: object, default: Any = None) -> Any:
        self.asked.append(str(key))
        return default

    def keys(self) -> Any:
        return self

    get_keys = keys


def info_use(asked: list[str], env: Environment | None) -> InfoUse:
    """Decide what becomes of the keys that were `asked` for. One that `env` lacks was never there."""
    if env:
        env.reset(0)
        given = set(env.info)
        asked = [key for key in asked if key in given or key in MASK_KEYS]
    mask_key = next((key for key in asked if key in MASK_KEYS), None)
    others = ", ".join(f"info[{key!r}]" for key in dict.fromkeys(asked) if key not in MASK_KEYS)
    problem = f"The network reads {others}, and an export has no `info`."
    if others and env:
        raise InputError(f"{problem} Move that into the observation, with a wrapper.")
    warning = f"{problem} It acts as if that were missing. If it is not, move it into the observation."
    return InfoUse(mask_key, (warning,) if others else ())
