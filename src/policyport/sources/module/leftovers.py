"""What --weights holds besides the module's own tensors, and whether that may have acted."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import filterfalse
from pathlib import Path
from typing import Any

from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import Finding, note
from policyport.sources.module import ONLY_TRAINING

_STATISTICS = re.compile(
    r"(^ob|obs|state|input|feature)\w*(rms|norm|mean|std|var|scaler|stats|filter)|normali[sz]|running_?(mean|stat)"
    r"|^(rms|mean|norm_?stats|scaler_?stats)$",
    re.IGNORECASE,
)
# These are as common among a run's options, so they count only as the names of arrays.
_MOMENTS = re.compile(r"(^|[._])(rms|mean|mu|var|norm|scaler|stats)($|[._])", re.IGNORECASE)
_FOR_TRAINING = re.compile(
    r"critic|value|target|teacher|optim|reward|discriminator|entropy|temperature|(^|[._])("
    r"(v|vf|q|qf)\d?|val|ret|returns?|adv|advantages?|aux|loss(es)?|(log_?)?alpha|log_?(std|sigma)"
    r")($|[._])|^(actor_|action_)?(std|sigma)$",
    re.IGNORECASE,
)


def names_statistics(name: str) -> bool:
    return bool(_STATISTICS.search(name))


def settle_left_over(parts: list[str], path: Path, facts: Facts) -> Finding:
    """The module of training had these `parts`, and its forward pass may have used them."""
    text = f"The module has no place for these parts of {path.name}: {', '.join(parts)}."
    is_unclear = not all(_FOR_TRAINING.search(part) or _STATISTICS.search(part) for part in parts)
    if is_unclear and not facts.settle(ONLY_TRAINING, f"{text} See the forward pass of training.", "true"):
        raise InputError(f"{text} Build it as it was built for training.")
    return note("weights-left-over", text)


def statistics_in(checkpoint: Mapping[Any, Any], own_parts: Collection[str]) -> list[str]:
    """Name what looks like a normaliser's statistics, outside the module's `own_parts`."""
    named = [
        str(key) for key, part in checkpoint.items() if part is not None and _STATISTICS.search(str(key))
    ]
    arrays = [
        ".".join(map(str, path))
        for path, x in _held(checkpoint)
        if getattr(x, "ndim", 0) and "." not in str(path[-1]) and path[-1] not in own_parts  # so of no layer
    ]
    arrays = [name for name in arrays if _STATISTICS.search(name) or _MOMENTS.search(name)]
    return list(filterfalse(_FOR_TRAINING.search, named)) or list(filterfalse(_FOR_TRAINING.search, arrays))


def _held(part: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(part, Mapping) and len(path) < 4:  # a pickle may hold itself
        for key, inner in part.items():
            yield from _held(inner, (*path, key))
    else:
        yield path, part
