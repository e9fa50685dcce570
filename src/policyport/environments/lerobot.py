"""The keys under which LeRobot's policies know the parts of an environment's observation."""

from collections.abc import Collection

from policyport.contract import spaces
from policyport.contract.spaces import KeyPath, Space

_PREFIX = "observation."
_OTHER_NAMES = {"pixels": "image", "agent_pos": "state"}


def places_of(keys: Collection[object], observed: Space) -> dict[str, KeyPath]:
    """Find where each of LeRobot's `keys` lies in `observed`. Gives none unless all are there."""
    found = {_key_of(path): path for path in spaces.leaves(observed) if path}
    return {str(key): found[str(key)] for key in keys} if all(key in found for key in keys) else {}


def _key_of(path: KeyPath) -> str:
    name = ".".join(map(str, path))
    if name.startswith("pixels."):
        name = f"images.{name.removeprefix('pixels.')}"
    return _PREFIX + _OTHER_NAMES.get(name, name.removeprefix(_PREFIX))
