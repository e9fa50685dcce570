"""What a module reads and writes in a TensorDict: its observation, its memory, its scores and its action."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.settings import ACTION
from policyport.contract.spaces import KeyPath
from policyport.contract.training import FORBIDDEN
from policyport.environments.classes import kinds
from policyport.environments.torchrl import Entry, Key, as_key, by_path, transforms_of
from policyport.frontends import trees
from policyport.frontends.pytorch.distributions import describe_distribution
from policyport.frontends.step import Categorical, StepOutput
from policyport.sources.base import Options
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing

IS_INIT = ("is_init",)
_RECURRENT = ("LSTMModule", "GRUModule")


def parts(policy: Any, *names: str) -> list[Any]:
    return [module for module in policy.modules() if kinds(module) & set(names)]


def keys_of(keys: Any) -> list[Key]:
    return list(dict.fromkeys(map(as_key, keys)))


def states_keys(policy: Any) -> bool:
    """Tell whether the policy has in_keys, which a subclass of TensorDictModuleBase need not set."""
    return bool(getattr(policy, "in_keys", None))


def reads_of(policy: Any) -> list[Key]:
    """List the policy's in_keys, or else what its parts read and none of them writes."""
    if states_keys(policy):
        return keys_of(policy.in_keys)
    written = _keys_of_parts(policy, "out_keys")
    return [key for key in _keys_of_parts(policy, "in_keys") if key not in written]


def writes_of(policy: Any) -> list[Key]:
    return keys_of(getattr(policy, "out_keys", None) or _keys_of_parts(policy, "out_keys"))


def _keys_of_parts(module: Any, side: str) -> list[Key]:
    """Join the in_keys or out_keys of the outermost parts that have some."""
    stated = (getattr(part, side, None) or _keys_of_parts(part, side) for part in module.children())
    return keys_of(key for keys in stated for key in keys)


def spelled(keys: Collection[Key]) -> str:
    return ", ".join(".".join(key) for key in keys)


def memory_of(policy: Any, env: Any) -> dict[str, tuple[Key, Key, torch.Tensor]]:
    """Give each recurrent state by name: where it is read, where it is written, and its first value."""
    found = []
    for module in parts(policy, *_RECURRENT):
        rnn = module.lstm if "LSTMModule" in kinds(module) else module.gru
        sizes = {"h": rnn.proj_size or rnn.hidden_size, "c": rnn.hidden_size}
        for name, key, to in zip(sizes, module.in_keys[1:], module.out_keys[1:], strict=False):
            found.append((name, (as_key(key), as_key(to), torch.zeros(rnn.num_layers, sizes[name]))))
    known, reads, writes = {x[0] for _, x in found}, reads_of(policy), writes_of(policy)
    for primer in (x for x in transforms_of(env) if "TensorDictPrimer" in kinds(x)):
        for key, start in primer._reset(TensorDict(), TensorDict()).items(True, True):
            if (key := as_key(key)) in reads and key not in known:
                found.append((key[-1], (key, ("next", *key) if ("next", *key) in writes else key, start)))
    if lost := [key for key in reads if ("next", *key) in writes and key not in {x[0] for _, x in found}]:
        raise InputError(
            f"The policy remembers {spelled(lost)}. Pass the env whose TensorDictPrimer starts that."
        )
    names = trees.state_names(range(len(found)), lambda index: found[index][0])
    return {name: found[index][1] for index, name in names.items()}


def reads_is_init(policy: Any) -> bool:
    """Whether anything reads it but recurrent layers, whose state starts from zeros anyway."""
    others = (
        x
        for x in parts(policy, "TensorDictModuleBase")
        if not kinds(x) & {*_RECURRENT, "TensorDictSequential"}
    )
    return any(IS_INIT in reads_of(module) for module in others)


def observed_alone(
    policy: Any, keys: list[Key], options: Options
) -> tuple[Preprocessing, dict[KeyPath, Entry]]:
    """Without an environment of TorchRL, match the `keys` that the policy reads with what the user gives."""
    first = next((x for x in policy.parameters() if x.ndim > 1), torch.zeros(()))
    is_said = options.env or options.obs_shape or options.recorded or options.controller
    own = spaces.box(first.shape[1:]) if first.ndim == 2 and not is_said else None
    example = options.example.to_dict() if "TensorDictBase" in kinds(options.example) else options.example
    planned = plan_preprocessing(options, own, example=trees.with_arrays(example))
    leaves = spaces.leaves(planned.network_space)
    if not states_keys(policy) and () not in leaves:
        keys = [tuple(map(str, path)) for path in leaves]
    elif not states_keys(policy) and len(keys) != 1:
        raise InputError(
            f"The {type(policy).__name__} sets no in_keys, so nothing says under which key it takes the "
            "observation. Set in_keys, or pass its TransformedEnv as env, or example= with its keys."
        )
    paths: dict[KeyPath, Key] = {(): keys[0]} if () in leaves and keys else {key: key for key in keys}
    if len(paths) < len(keys) or not paths.keys() <= leaves.keys():
        raise InputError(
            f"The policy reads {spelled(keys)}, but the observation is {spaces.describe(planned.space)}. "
            "Pass its TransformedEnv as env, or example= with one array under each of those keys."
        )
    entries = {}
    for path, key in paths.items():
        entry = Entry(
            key, leaves[path], {"float32": first.dtype, "int32": torch.long}.get(leaves[path].dtype)
        )
        # GymEnv hands a choice on as one-hot, unless it is told otherwise.
        is_choice = isinstance(entry.leaf, (spaces.Discrete, spaces.MultiDiscrete))
        is_one_hot = is_choice and first.shape[1:] == (sum(entry.counts),)
        entries[path] = replace(entry, dtype=first.dtype, is_one_hot=True) if is_one_hot else entry
    return planned, entries


def action_keys(policy: Any, added: list[Key], options: Options) -> list[Key]:
    """Find the action among the policy's out_keys, or else among the keys that a call has `added`."""
    written = keys_of(getattr(policy, "out_keys", None) or added)
    if not written:
        raise InputError(
            f"The {type(policy).__name__} writes nothing. It must put its action in the TensorDict."
        )
    named = [key for key in written if "action" in (key[0], key[-1])]
    if named and ACTION.name not in options.settings:
        return named
    by_name = {spelled([key]): key for key in written}
    return [by_name[options.facts.choose(ACTION, list(by_name), f"The policy writes {spelled(written)}.")]]


def acted_alone(policy: Any, given: Any, data: Any, options: Options) -> dict[KeyPath, Entry]:
    """Without an environment of TorchRL, describe the actions in `data`, by any spec of the policy."""
    entries, specs = [], getattr(policy, "spec", None)
    taken = options.env.action_space if options.env else None
    had = keys_of(given.keys(True, True))
    added = [key for key in keys_of(data.keys(True, True)) if key not in had]
    for key in action_keys(policy, added, options):
        row, spec = trees.as_numpy(data[key][0]), specs.get(key, None) if specs is not None else None
        choice = scored(policy, data, key).choices().get(())
        leaf = Entry.of(key, spec).leaf if spec is not None else spaces.box(row.shape, row.dtype)
        if isinstance(choice, Categorical) and isinstance(leaf, spaces.Box):
            leaf = spaces.choices(
                choice.groups or np.full(choice.logits.shape[1:-1], choice.logits.shape[-1])
            )
        elif isinstance(taken, (spaces.Discrete, spaces.MultiDiscrete)) and isinstance(leaf, spaces.Box):
            leaf = spaces.choices(taken.high - taken.low + 1)
        entries.append(
            Entry(key, leaf, is_one_hot=not isinstance(leaf, spaces.Box) and row.size > leaf.low.size)
        )
    return by_path(entries)


def head_of(policy: Any, key: Key) -> Any:
    """Find the module that chooses the action at `key`, if there is one."""
    heads = parts(policy, "QValueModule", "ProbabilisticTensorDictModule")
    return next((x for x in reversed(heads) if key in map(as_key, x.out_keys)), None)


def mask_key(head: Any) -> Key | None:
    given = dict(zip(getattr(head, "dist_keys", ()), getattr(head, "in_keys", ()), strict=False))
    key = getattr(head, "action_mask_key", None) or given.get("mask")
    return as_key(key) if key else None


def scored(policy: Any, data: Any, key: Key, wanted: Collection[str] = ()) -> StepOutput:
    """Read what the action at `key` was chosen by, from `data` as the policy has left it."""
    head, value = head_of(policy, key), data.get("state_value", None)
    output = StepOutput(value=None if value is None else value[..., 0])
    if head is None or any(data.get(name, None) is None for name in head.in_keys):
        return output
    output = replace(output, allowed=data[mask].bool() if (mask := mask_key(head)) else None)
    if "QValueModule" in kinds(head):
        values = data[head.action_value_key]
        values = head._support_expected(values) if hasattr(head, "support") else values.clamp(min=FORBIDDEN)
        if head.action_space == "mult_one_hot":
            return replace(output, distribution=Categorical(values, tuple(head.var_nums)))
        return replace(output, q_values=values)
    distribution = head.get_dist(data)
    if "log_prob" in wanted:
        log_prob = data.get(head.log_prob_key, None)
        log_prob = distribution.log_prob(data[key]) if log_prob is None else log_prob
        output = replace(output, log_prob=log_prob.flatten(1).sum(1) if log_prob.ndim > 1 else log_prob)
    if isinstance(given := describe_distribution(distribution), Categorical):
        given = Categorical(given.logits.clamp(min=FORBIDDEN))
    return replace(output, distribution=given)
