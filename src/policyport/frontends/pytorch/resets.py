"""Start an episode as a live or a scripted module does, by its own methods."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from policyport.contract.facts import Facts
from policyport.frontends import trees
from policyport.frontends.initial_memory import starts_from_zeros
from policyport.frontends.patches import own_randomness
from policyport.frontends.purity.values import contents, with_numbers

# Isaac Lab and rsl_rl have reset, and legged_gym reset_memory. reset_parameters is no such method.
_MEMORY = r"(_(memory|memories|hidden|states?|history|episode|buffers?|rnn|lstm))"
_RESET = re.compile(
    rf"(reset|clear|on_reset){_MEMORY}*|(init|initiali[sz]e|zero){_MEMORY}+"
    r"|(new|start|begin)_episode|(on_)?episode_(start|begin)"
)
_FLAGS, _INDICES = re.compile(r"done|mask|terminat"), re.compile(r"(ids?|idx|indices)$")
_COUNTS = re.compile(r"batch|size|num|envs|^(n|b|bs|bsz)$", re.IGNORECASE)

# Puts parts of the memory into the module, calls the methods that it is given, and gives those parts then.
AfterReset = Callable[[Mapping[str, Any], Sequence[str]], Mapping[str, Any]]


def find_resets(module: torch.nn.Module, copy: Callable[[], torch.nn.Module]) -> list[str]:
    """Name the methods that may start an episode, by dotted paths. `copy` makes a module to try them on."""
    return [name for name in _candidates(module) if _keeps_weights(copy(), name)]


def reset(module: torch.nn.Module, resets: Sequence[str]) -> None:
    """Call each of `resets` for the one environment that an export runs."""
    for name in resets:
        # One may fail on memory that is still None. `left_to_zero` finds whatever stays unset.
        with suppress(Exception), torch.no_grad():
            method = _method(module, name)
            if (arguments := _arguments(method)) is not None:
                method(*arguments)


def resets_of_memory(
    module: torch.nn.Module, resets: Sequence[str], memory: Mapping[str, Any], after_reset: AfterReset
) -> list[str]:
    """Keep the outermost of `resets` that set `memory`. Any other may wipe what training left.

    A normaliser's reset is such a method. One that takes the first observation, say, cannot be tried, and
    so counts.
    """

    def sets_memory(name: str) -> bool:
        if _arguments(_method(module, name)) is None:
            return any(part.startswith(_owner(name)) for part in memory)
        tried = (with_numbers(dict(memory), number) for number in (1, 0))
        return any(_contents_of(held) != _contents_of(after_reset(held, [name])) for held in tried)

    with own_randomness():
        owners = {name: _owner(name) for name in resets if sets_memory(name)}
    prefixes = set(owners.values())
    return [name for name, owner in owners.items() if not owner.startswith(tuple(prefixes - {owner}))]


def left_to_zero(
    memory: Mapping[str, Any],
    after_reset: AfterReset,
    start: Mapping[str, Any],
    resets: Sequence[str],
    facts: Facts,
) -> list[str]:
    """Ask about the memory whose start nothing tells. Return the names of those parts that start as zeros.

    Args:
        memory: Each part as it is in mid-episode, by name.
        after_reset: Shows what methods make of such parts.
        start: Each part as the module holds it, once it is reset.
        resets: The methods that set this memory.
        facts: Where the answer comes from.
    """
    with own_randomness():
        one, other = (_contents_of(after_reset(with_numbers(dict(memory), x), resets)) for x in (1, 0))
    unset = [name for name in memory if one[name] != other[name]]
    if not resets:  # so a blank memory shows the start
        # Any step would have replaced a None, or turned a flag.
        has_not_acted = any(start[name] is None or isinstance(start[name], bool) for name in memory)
        unset = [name for name in unset if not (has_not_acted or _is_blank(start[name]))]
    return unset if unset and starts_from_zeros(facts, unset, resets) else []


def _contents_of(memory: Mapping[str, Any]) -> dict[str, Any]:
    return {name: contents(value) for name, value in memory.items()}


def _is_blank(value: Any) -> bool:
    return not any(x.any() if trees.is_array(x) else x for x in trees.leaves(value).values())


def _candidates(module: torch.nn.Module) -> Iterator[str]:
    """Name the likely methods, the parts' first and `reset` last, so the policy's own has the last word."""
    for path, part in reversed(list(module.named_modules())):
        is_script = isinstance(part, torch.jit.ScriptModule)
        if isinstance(part, (torch.nn.ModuleDict, torch.nn.ParameterDict)):  # whose clear() drops the layers
            continue
        names = filter(_RESET.fullmatch, part._c._method_names() if is_script else dir(part))
        for name in sorted(names, key=lambda name: name == "reset"):
            if callable(getattr(part, name)) and not isinstance(getattr(part, name), torch.nn.Module):
                yield f"{path}.{name}".removeprefix(".")


def _keeps_weights(module: torch.nn.Module, name: str) -> bool:
    """Tell whether the method `name` leaves the weights alone. Some resets initialise the layers anew."""

    def weights() -> list[Any]:
        named = module.named_parameters()  # one that is not trained may be memory
        return [contents(x) for key, x in named if x.requires_grad or re.search("weight|bias", key)]

    before = weights()
    with own_randomness():
        reset(module, [name])
    return weights() == before


def _owner(name: str) -> str:
    """Return the prefix of all names that belong to the same module as the method `name`."""
    return name[: name.rfind(".") + 1]


def _method(module: torch.nn.Module, name: str) -> Any:
    path, _, last = name.rpartition(".")
    return getattr(dict(module.named_modules())[path], last)


def _arguments(method: Any) -> list[Any] | None:
    """Give what `method` needs for one environment, or None if a name does not tell that."""
    if isinstance(method, torch.ScriptMethod):
        required = [x.name for x in method.schema.arguments[1:] if not x.has_default_value()]
    else:
        parameters = inspect.signature(method).parameters.values()
        required = [x.name for x in parameters if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]
    arguments = [_for_one_environment(name) for name in required]
    return None if any(x is None for x in arguments) else arguments


def _for_one_environment(argument: str) -> Any:
    if _FLAGS.search(argument):
        return torch.ones(1, dtype=torch.bool)
    if _INDICES.search(argument):
        return torch.zeros(1, dtype=torch.long)
    if argument == "device":
        return torch.device("cpu")
    return 1 if _COUNTS.search(argument) else None
