"""Starting an episode as a live or a scripted module does, by its own methods."""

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
_RESET = re.compile(r"(reset|clear)(_(memory|memories|hidden|states?|history|episode|buffers?|rnn|lstm))*")
_FLAGS, _INDICES = re.compile(r"done|mask|terminat"), re.compile(r"(ids?|idx|indices)$")


def find_resets(copy: Callable[[], torch.nn.Module]) -> list[str]:
    """Name the methods that start an episode, by their dotted paths. `copy` makes a module to try them on."""
    return [name for name in _candidates(copy()) if _keeps_weights(copy(), name)]


def has_resets(module: torch.nn.Module) -> bool:
    return any(_candidates(module))


def reset(module: torch.nn.Module, resets: Sequence[str]) -> None:
    """Call each of `resets` for the one environment that an export runs."""
    for name in resets:
        # One may fail on memory that is still None. `left_to_zero` finds whatever stays unset.
        with suppress(Exception), torch.no_grad():
            path, _, last = name.rpartition(".")
            method = getattr(dict(module.named_modules())[path], last)
            method(*map(_for_one_environment, _required(method)))


def left_to_zero(
    memory: Mapping[str, Any],
    after_reset: Callable[[Mapping[str, Any]], Mapping[str, Any]],
    start: Mapping[str, Any],
    resets: Sequence[str],
    facts: Facts,
) -> list[str]:
    """Ask about the memory whose start nothing tells. Returns the names of those parts that start as zeros.

    Args:
        memory: Each part as it is in mid-episode, by name.
        after_reset: Puts such parts into the module, resets it, and gives what they are then.
        start: Each part as the module holds it, once it is reset.
        resets: The methods that do so.
        facts: Where the answer comes from.
    """
    with own_randomness():
        one, other = (_contents_of(after_reset(with_numbers(dict(memory), number))) for number in (1, 0))
    unset = [name for name in memory if one[name] != other[name]]
    if len(unset) == len(memory):  # so no method is a reset of this memory, and a blank one shows the start
        # Any step would have replaced a None, or turned a flag.
        has_not_acted = any(start[name] is None or isinstance(start[name], bool) for name in memory)
        unset, resets = [name for name in unset if not (has_not_acted or _is_blank(start[name]))], ()
    return unset if unset and starts_from_zeros(facts, unset, resets) else []


def _contents_of(memory: Mapping[str, Any]) -> dict[str, Any]:
    return {name: contents(value) for name, value in memory.items()}


def _is_blank(value: Any) -> bool:
    return not any(x.any() if trees.is_array(x) else x for x in trees.leaves(value).values())


def _candidates(module: torch.nn.Module) -> Iterator[str]:
    """The parts come first, and `reset` last, so that the policy's own has the last word."""
    for path, part in reversed(list(module.named_modules())):
        is_script = isinstance(part, torch.jit.ScriptModule)
        if isinstance(part, (torch.nn.ModuleDict, torch.nn.ParameterDict)):  # whose clear() drops the layers
            continue
        for name in sorted(filter(_RESET.fullmatch, part._c._method_names() if is_script else dir(part)))[
            ::-1
        ]:
            if callable(getattr(part, name)) and not isinstance(getattr(part, name), torch.nn.Module):
                yield f"{path}.{name}".removeprefix(".")


def _keeps_weights(module: torch.nn.Module, name: str) -> bool:
    """Some modules have a `reset` that initialises their layers anew."""

    def weights() -> list[Any]:
        named = module.named_parameters()  # one that is not trained may be memory
        return [contents(x) for key, x in named if x.requires_grad or re.search("weight|bias", key)]

    before = weights()
    with own_randomness():
        reset(module, [name])
    return weights() == before


def _required(method: Any) -> list[str]:
    if isinstance(method, torch.ScriptMethod):
        return [x.name for x in method.schema.arguments[1:] if not x.has_default_value()]
    parameters = inspect.signature(method).parameters.values()
    return [x.name for x in parameters if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]


def _for_one_environment(argument: str) -> Any:
    if _FLAGS.search(argument):
        return torch.ones(1, dtype=torch.bool)
    return torch.zeros(1, dtype=torch.long) if _INDICES.search(argument) else 1  # else a number of them
