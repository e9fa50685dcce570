"""Describing a module, together with its environment's transforms."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import left_to_user, note
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import InputStatistics
from policyport.contract.settings import ACTION
from policyport.contract.spaces import KeyPath
from policyport.environments.classes import kinds
from policyport.environments.torchrl import BaseEnv, Entry, Key, as_key, space_of, transforms_of
from policyport.frontends import trees
from policyport.frontends.patches import own_randomness
from policyport.frontends.pytorch.copies import check_finite, private_copy, traceable_copy
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput
from policyport.sources import torch_weights
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.torchrl import reading
from policyport.sources.torchrl.acting import PATCHES, Acting, as_entries, call, decoded
from policyport.sources.torchrl.transforms import (
    Transforms,
    as_steps,
    inverted,
    private_env,
    traceable_parts,
)
from policyport.steps.base import inner_space
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing, row_within

_NO_TRANSFORMS = left_to_user(
    "no-transforms", "any transforms, which only a TransformedEnv as env would show"
)


def describe_policy(thing: Any, options: Options) -> LoadedPolicy:
    policy, given = _loaded(thing, options), options.env and options.env.torchrl
    base = BaseEnv(given) if given else None
    env: Any = private_env(given) if base else None
    memory = reading.memory_of(policy, env)
    kept = {key for key, _, _ in memory.values()}
    reads = [key for key in reading.reads_of(policy) if key not in (reading.IS_INIT, *kept)]
    if base:
        planned, observed = _planned(base, given, options), base.observed
    else:
        planned, observed = reading.observed_alone(policy, reads, options)
    transforms = traceable_parts(env, reads)
    steps = as_steps(transforms, base) if base else []
    state = {name: start for name, (_, _, start) in memory.items()}

    acting, trial = Acting(observed, memory, options.request.wanted, bool(steps)), traceable_copy(policy)
    which = f"reads {reading.spelled(reads)}" if reading.states_keys(policy) else "sets no in_keys"
    problem = f"The policy, which {which}, fails on {spaces.describe(planned.space)}"
    with as_input_error(problem, _way_to_feed(policy, bool(base))), torch.no_grad():
        row = row_within(inner_space(steps, planned.network_space)) if steps else planned.network_row()
        rows, started = {name: x[None] for name, x in state.items()}, torch.zeros(1, dtype=torch.bool)
        fed = acting.given(StepInput(trees.map_arrays(torch.tensor, row), rows, started))
        _require_batches(trial, fed)
        data = call(trial, fed.clone(), sample=False)
    acted = base.acted if base else reading.acted_alone(policy, fed, data, options)
    keys = reading.keys_of(env.action_keys) if base else [entry.key for entry in acted.values()]
    problem = f"The policy does not write {reading.spelled(keys)} as {spaces.describe(space_of(acted))}"
    with as_input_error(problem, "Pass the environment that it was trained in."), torch.no_grad():
        inverts = _changes_action(transforms, data, acted)
    is_direct = () in acted and not (
        inverts and kinds(env.full_action_spec[keys[0]]) & {"OneHot", "Categorical"}
    )
    epsilon = _epsilon(policy, keys[0], is_direct and not inverts) if options.request.sample else None
    acting = replace(
        acting,
        acted=acted,
        for_inverses=keys if inverts else (),
        chosen_at=keys[0] if is_direct else (),
        explores_by_epsilon=bool(epsilon),
        draws=options.request.sample,
    )

    if base and (unprimed := kept - set(reading.keys_of(env.observation_spec.keys(True, True)))):
        raise InputError(
            f"The policy carries {reading.spelled(sorted(unprimed))} between steps, but the environment has "
            "no primer for that, so its rollouts forget it. Pass the environment of training, with "
            "env.append_transform(module.make_tensordict_primer())."
        )
    head = reading.head_of(policy, keys[0])
    masks = {path: x.leaf.shape for path, x in observed.items() if x.key == reading.mask_key(head)}
    names = ", ".join(type(x).__name__ for x in transforms_of(env))
    findings = [note("transforms-built-in", f"Built in the transforms {names}.")] if names else []
    return LoadedPolicy(
        Provenance("torchrl", type(policy).__name__, versions=versions("torchrl", "tensordict", "torch")),
        planned,
        TorchNetwork(torch.nn.ModuleDict({"policy": policy}), acting.step, PATCHES),
        partial(acting.roll, policy, env),
        space_of(acted),
        [replace(x, inverts=inverts) if isinstance(x, Transforms) else x for x in reversed(steps)],
        stages=[Stage("network", type(policy).__name__)],
        initial_state={name: start.numpy() for name, start in state.items()},
        reads_started=reading.reads_is_init(policy),
        observation_masks={
            path: [shape[-1]] * torch.Size(shape[:-1]).numel() for path, shape in masks.items()
        },
        exploration_rate=epsilon,
        is_distributional=hasattr(head, "support"),
        statistics={path: found for path, x in observed.items() if (found := _statistics(transforms, x))},
        findings=findings if base else [_NO_TRANSFORMS],
    )


def _loaded(thing: Any, options: Options) -> Any:
    policy = private_copy(thing)
    if path := options.weights:
        found = torch_weights.state_dicts(torch_weights.load_file(path, options.trust))
        needed = {name: x for name, x in policy.state_dict().items() if torch.is_tensor(x)}
        unused = torch_weights.assign(needed, found, str(path))
        torch_weights.refuse_unused(list(unused), str(path))
    check_finite(policy)
    if "log_prob" in options.request.wanted:
        for head in reading.parts(policy, "ProbabilisticTensorDictModule"):
            head.return_log_prob = True  # which spares a squashed draw the rounding of an inverse tanh
    return policy


def _way_to_feed(policy: Any, has_env: bool) -> str:
    fix = "Pass the environment that it was trained in" + ("." if has_env else ", example= or --obs-shape.")
    if reading.states_keys(policy):
        return f"{fix} It cannot read rewards or actions."
    return f"{fix} Set in_keys to all that it reads."


def _require_batches(policy: Any, one_row: Any) -> None:
    """Refuse a policy that was written for a TensorDict without a batch axis, and takes that for another."""

    def results(data: Any) -> dict[Key, torch.Tensor] | None:
        with suppress(Exception), own_randomness(0):
            written = call(policy, data.clone(), sample=False)
            return as_entries(written[0] if data.batch_size else written)
        return None

    def agree(one: Mapping[Key, torch.Tensor], other: Mapping[Key, torch.Tensor] | None) -> bool:
        if other is None or one.keys() != other.keys():
            return False
        pairs = [(x.flatten().double(), other[key].flatten().double()) for key, x in one.items()]
        return all(x.shape == y.shape and x.allclose(y, 1e-3, 1e-3, equal_nan=True) for x, y in pairs)

    unbatched, batched = results(one_row[0]), results(one_row)
    if unbatched is None or agree(unbatched, batched):
        return
    if batched is None or not agree(batched, results(torch.cat([one_row, one_row]))):
        raise InputError(
            "The policy works only on a TensorDict without a batch axis, and an export calls it with one, as "
            "TorchRL's losses do. Count its axes from the end, as in dim=-1 or Flatten(-3)."
        )


def _planned(base: BaseEnv, env: Any, options: Options) -> Preprocessing:
    if options.example is not None or ACTION.name in options.settings:
        raise InputError(
            "The environment says what is observed and acted. Leave out example= and --set action."
        )
    names = {name for transform in transforms_of(env) for name in kinds(transform)}
    if options.normalizer is not None and names & {"ObservationNorm", "VecNorm", "VecNormV2"}:
        raise InputError(
            "The environment's transforms normalise. Leave out --normalizer and --no-normalizer."
        )
    planned, skip = plan_preprocessing(options), getattr(base.base, "frame_skip", 1)
    return planned.telling(left_to_user("emulator", f"frame_skip={skip}")) if skip > 1 else planned


def _changes_action(transforms: list[Any], data: Any, acted: Mapping[KeyPath, Entry]) -> bool:
    """Try the inverses of `transforms` on the policy's output, and see whether they touch the action."""
    copies, given = [traceable_copy(x) for x in transforms if isinstance(x, torch.nn.Module)], data.clone()
    before = {key: (x, x._version) for key, x in as_entries(given).items()}
    taken = inverted(copies, given)
    decoded(taken, acted)  # which fails if the action is missing
    written = ((taken[x.key], *before.get(x.key, (None, 0))) for x in acted.values())
    return any(now is not earlier or now._version != version for now, earlier, version in written)


def _epsilon(policy: Any, key: Key, is_direct: bool) -> float | None:
    if reading.parts(policy, "OrnsteinUhlenbeckProcessModule"):
        raise InputError("--sample does not cover Ornstein-Uhlenbeck noise. Leave it out.")
    if not (found := reading.parts(policy, "EGreedyModule")):
        return None
    if not is_direct or getattr(reading.head_of(policy, key), "action_space", "") not in (
        "one_hot",
        "categorical",
    ):
        raise InputError(
            "--sample covers EGreedyModule only after Q-values of a single choice. Leave it out."
        )
    return float(found[0].eps) or None


def _statistics(transforms: list[Any], entry: Any) -> InputStatistics | None:
    """Say where an observation lies, if the first transform that reads it is a normaliser."""
    readers = (x for x in transforms if entry.key in map(as_key, getattr(x, "in_keys", None) or ()))
    norm: Any = next(readers, None)
    if "ObservationNorm" not in kinds(norm) or entry.leaf.dtype != "float32":
        return None
    loc, scale = norm.loc.double(), norm.scale.double()
    mean, std = (loc, scale) if norm.standard_normal else (-loc / scale, 1 / scale)
    fits = mean.shape in ((), entry.leaf.shape) and bool(torch.isfinite(mean + std).all())
    return InputStatistics.of(mean.numpy(), std.abs().numpy()) if fits else None
