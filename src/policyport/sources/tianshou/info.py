"""What a network reads from `info`, which a Collector fills from the environment."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn

from tianshou.data import Batch

from policyport.contract.errors import InputError
from policyport.environments.drivers import MASK_KEYS
from policyport.sources.base import Options
from policyport.sources.tianshou import INFO_STAYS_EMPTY

_ANY_KEY = "*"  # is asked for by going through all keys


class _Unusable:
    """A value that can be passed on, kept and printed. Any other use fails."""

    def __init__(self, truth: bool) -> None:
        self._truth = truth

    def __bool__(self) -> bool:
        return self._truth

    def __format__(self, spec: str) -> str:
        return ""

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError

    __hash__ = None  # type: ignore[assignment]


class InfoSpy:
    """A stand-in for an `info` that holds only `entries`, which notes what is asked for."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries
        self.asked: dict[str, None] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Batch  # for a network that checks before it asks

    def __contains__(self, key: object) -> bool:
        self.asked[str(key)] = None
        return key in self._entries

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):  # Batch indexes its parts by row
            raise IndexError(key)
        self.asked[key] = None
        return self._entries[key]

    def __getattr__(self, key: str) -> Any:
        if not key.startswith("_") and key in self:
            return self._entries[key]
        raise AttributeError(key)

    def __iter__(self) -> Any:
        self.asked[_ANY_KEY] = None
        return iter(self._entries)

    def __len__(self) -> int:
        return 1  # so that `if info:` goes on to ask

    def is_empty(self, recurse: bool = False) -> bool:
        return False

    def get(self, key: Any, default: Any = None) -> Any:
        return self._entries[key] if key in self else default

    def keys(self) -> Any:
        return self

    def values(self) -> list[Any]:
        return [self._entries[key] for key in self]

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self._entries[key]) for key in self]

    get_keys = keys


def mask_key_in_info(act: Callable[[InfoSpy], Any], mask: Callable[[], Any], options: Options) -> str | None:
    """Name the key under which the network reads the action mask, if it does.

    Args:
        act: Plays a few steps with such an `info`. Gives something that is equal for equal results, or the
            error that they meet.
        mask: Makes a mask that allows every action.
        options: For the environment, and the user's answer.

    Raises:
        InputError: Any other key can change the action.
    """
    spy = InfoSpy({})
    usual = act(spy)
    masks = {}
    if mask_key := next((key for key in spy.asked if key in MASK_KEYS), None):
        masks = {mask_key: mask()}
        spy = InfoSpy(masks)
        usual = act(spy)

    is_needed = isinstance(usual, (KeyError, AttributeError))
    if isinstance(usual, Exception) and not is_needed:  # the dry run meets it again, and explains it
        return mask_key
    keys = [key for key in spy.asked if key not in MASK_KEYS]
    for count, _ in enumerate(keys, 1):  # which grows, where one key leads to another
        spies = [InfoSpy(masks | dict.fromkeys(keys[:count], _Unusable(truth))) for truth in (True, False)]
        results = [act(spy) for spy in spies]
        keys += [key for key in spies[0].asked if key not in (*keys, *MASK_KEYS)]
        if is_needed or results != [usual, usual]:
            _refuse_unless_never_given(keys[count - 1 :], is_needed, options)
            break
    return mask_key


def _refuse_unless_never_given(keys: Collection[str], is_needed: bool, options: Options) -> None:
    named = ", ".join("all of `info`" if key == _ANY_KEY else f"info[{key!r}]" for key in keys)
    problem = f"The network reads {named}, and an export has no `info`."
    if options.env and not is_needed and _ANY_KEY not in keys:
        where = f"{problem} --env does not give that as an episode starts. See whether its step() ever does."
        is_absent = set(options.env.first_info).isdisjoint(keys)
        if is_absent and options.facts.settle(INFO_STAYS_EMPTY, where, usual="true"):
            return
    raise InputError(f"{problem} Move that into the observation, with a wrapper.")
