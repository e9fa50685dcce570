"""Timing each target of a bundle as Python calls it, on the observations of its trace."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policyport.bundle.reading import Bundle, open_bundle
from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import nest
from policyport.contract.targets import TARGETS, target_names
from policyport.contract.trace import Trace
from policyport.files.reading import PathLike
from policyport.frontends.patches import quiet
from policyport.runtime.hardware import Hardware, ProviderShare
from policyport.runtime.policy import Policy, load, require_policy
from policyport.verification.budget import Budget
from policyport.workflows.trust import require_trusted

_log = logging.getLogger(__name__)
_WARM_UP = 0.1  # of the fewest steps
_MIN_STEPS, _MAX_STEPS = 100, 1_000_000
_MIN_BATCHES = 2
_MAX_BATCH_BYTES = 2**30


@dataclass(frozen=True)
class Timing:
    target: str
    p50_us: float  # of one `act` that runs the network
    p99_us: float
    rows_per_second: float  # through `predict`
    size_bytes: int
    first_load_ms: float  # with importing the engine, and for C with compiling unless that was cached
    load_ms: float
    queued_us: float | None = None  # of one that only takes a planned action from the queue
    provider_share: ProviderShare | None = None


@dataclass(frozen=True)
class Benchmark:
    batch: int
    timings: list[Timing]
    not_run: dict[str, str]  # why, for each target whose engine this machine lacks


def bench(
    bundle: PathLike,
    *,
    target: str | Sequence[str] | None = None,
    batch: int = 256,
    seconds: float = 0.5,
    trust: bool = False,
    threads: int = 1,
    provider: str | None = None,
) -> Benchmark:
    """Time the targets of a bundle as Python calls them.

    Args:
        bundle: The folder that `export` wrote.
        target: One target or several, instead of all that this machine can run.
        batch: The rows in a batch.
        seconds: How long to spend on each target's steps, and again on its batches.
        trust: Compile and run the bundle's C even if this machine did not write it.
        threads: How many share one step.
        provider: One of onnxruntime's execution providers, such as "cuda", on which to run the ONNX file.

    Returns:
        Each target's times and size, and why any other was not run.

    Raises:
        InputError: The bundle cannot be read, a target that was named cannot be run, or its C needs `trust`.
    """
    if not 0 < seconds < float("inf"):
        raise InputError(f"Cannot time for {seconds} seconds. Pass a positive --seconds.")
    hardware = Hardware(threads, provider)
    with open_bundle(bundle) as stored:
        require_policy(stored.manifest)
        names = target_names(target) if target else list(stored.manifest.targets)
        for name in names:
            stored.require_target(name)
        hardware.require_fits(names)
        require_trusted(stored, names, trust)
        trace = stored.trace()
        sizes = {name: _size(stored, name) for name in names}
    _check_fits(stored.manifest, batch)
    result = Benchmark(batch, [], {})
    for name in names:
        _log.info(f"Timing {name}")
        with quiet():
            try:
                (_, first_load), (policy, again) = (
                    _timed_load(bundle, name, hardware.of(name)) for _ in range(2)
                )
            except InputError as error:
                if target or hardware.of(name).provider is not None:  # asked for by name
                    raise
                result.not_run[name] = str(error)
                continue
            steps = step_durations(policy, stored.manifest, trace, seconds)
            queued = _queued_us(policy, stored.manifest, trace, seconds)
            batches = _durations(_batches(policy, stored.manifest, trace, batch), seconds, 1, _MIN_BATCHES)
        p50, p99 = (1e6 * np.percentile(steps, [50, 99])).tolist()
        rate = batch / float(np.median(batches))
        result.timings.append(
            Timing(
                name,
                p50,
                p99,
                rate,
                sizes[name],
                1e3 * first_load,
                1e3 * again,
                queued,
                policy.provider_share,
            )
        )
    return result


def step_durations(policy: Policy, manifest: Manifest, trace: Trace, seconds: float) -> list[float]:
    """Time steps that run the network. Of a policy with a queue, those are sure to be an episode's first."""
    if manifest.steps_per_plan > 1:
        trace = replace(trace, episode_start=np.ones(len(trace), bool))
    least = min(_MIN_STEPS, max(Budget.of(manifest).runs // 10, 1))
    return _durations(_steps(policy, manifest, trace), seconds, math.ceil(least * _WARM_UP), least)


def _queued_us(policy: Policy, manifest: Manifest, trace: Trace, seconds: float) -> float | None:
    if (queued := manifest.steps_per_plan - 1) == 0:
        return None
    episode = trace.take(np.zeros(queued + 1, int))
    steps = _steps(policy, manifest, replace(episode, episode_start=np.arange(queued + 1) == 0))

    def after_each_plan() -> Iterator[Callable[[], Any]]:
        for plan in steps:
            plan()
            yield from itertools.islice(steps, queued)

    return 1e6 * float(np.median(_durations(after_each_plan(), seconds, 0, queued)))


def _size(bundle: Bundle, target: str) -> int:
    return sum((bundle.folder / name).stat().st_size for name in bundle.files_under(TARGETS[target].path))


def _check_fits(manifest: Manifest, batch: int) -> None:
    if batch < 1:
        raise InputError(f"--batch must be at least 1, not {batch}.")
    most = _MAX_BATCH_BYTES // sum(spec.zeros(1).nbytes for spec in manifest.signature.inputs)
    if batch > max(most, 1):
        raise InputError(f"The inputs of {batch:,} rows are over 1 GiB. Pass --batch {max(most, 1)} or less.")


def _timed_load(path: PathLike, target: str, hardware: Hardware) -> tuple[Policy, float]:
    start = time.perf_counter()
    policy = load(path, target, seed=0, threads=hardware.threads, provider=hardware.provider)
    return policy, time.perf_counter() - start


def _durations(calls: Iterator[Callable[[], Any]], seconds: float, warm_up: int, least: int) -> list[float]:
    for call in itertools.islice(calls, warm_up):
        call()
    durations: list[float] = []
    clock = time.perf_counter
    deadline = clock() + seconds
    for call in itertools.islice(calls, _MAX_STEPS):
        start = clock()
        call()
        end = clock()
        durations.append(end - start)
        if end > deadline and len(durations) >= least:
            break
    return durations


def _steps(policy: Policy, manifest: Manifest, trace: Trace) -> Iterator[Callable[[], Any]]:
    """Yield the trace's steps, over and over. Resetting happens between the calls, so it is not timed."""
    arguments = [_arguments(manifest, trace, step) for step in range(len(trace))]
    for starts, (obs, given) in itertools.cycle(zip(trace.episode_start.tolist(), arguments, strict=True)):
        if starts:
            policy.reset(target_return=given.get("target_return"))
        mask, reward = given.get("action_mask"), given.get("reward")
        yield lambda: policy.act(obs, action_mask=mask, reward=reward)  # noqa: B023  (called at once)


def _batches(policy: Policy, manifest: Manifest, trace: Trace, rows: int) -> Iterator[Callable[[], Any]]:
    obs, given = _arguments(manifest, trace, np.arange(rows) % len(trace))
    state = policy.predict(obs, **given)[1] if manifest.steps_per_plan == 1 else None
    return itertools.repeat(lambda: policy.predict(obs, state, **given))


def _arguments(manifest: Manifest, trace: Trace, steps: int | np.ndarray) -> tuple[Any, dict[str, Any]]:
    """Return the observation as an environment gives it, and the keywords that go with it."""
    having = manifest.signature.having
    parts = {spec.path: trace.inputs[spec.name][steps] for spec in having(Role.OBSERVATION)}
    others = having(Role.ACTION_MASK, Role.REWARD, Role.TARGET_RETURN)
    keywords = {spec.role.value: trace.inputs[spec.name][steps] for spec in others}
    return nest(manifest.observation_space, parts), keywords
