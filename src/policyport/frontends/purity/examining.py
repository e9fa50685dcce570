"""Find out what a policy's action rests on, besides its inputs.

What a call changes is found by comparison, and whether that can change the action by trials.
"""

import io
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

from policyport.contract.errors import InputError
from policyport.frontends import trees
from policyport.frontends.patches import own_randomness
from policyport.frontends.purity.readings import CHANCE, CLOCK, Readings
from policyport.frontends.purity.slots import ABSENT, changed_slots, created_slots, slots_of
from policyport.frontends.purity.trials import Examined, Outcome, Trials, standing_in
from policyport.frontends.purity.values import contents, is_array, with_numbers
from policyport.frontends.purity.watching import Watch, watching


@dataclass(frozen=True)
class Purity:
    watch: Watch
    remembered: dict[str, Any] = field(default_factory=dict)  # changes the action; by name, with a value
    written: Sequence[str] = ()  # all that each call changes, logs and caches too
    changed: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # by any call, with values that it had

    def require_pure(self) -> None:
        if self.remembered:
            raise memory_error(self.remembered)


class FrozenReadingError(InputError):
    """The action depends on a clock or on random draws, which `sources` names."""

    def __init__(self, sources: Sequence[str]) -> None:
        self.sources = sources
        if any(name.startswith(CLOCK) for name in sources):
            rest = "one moment. Pass the time in the observation, or count steps in a state."
        else:
            rest = "one draw. Turn exploration off, or draw with the tensor library and pass --sample."
        super().__init__(
            f"The policy's action depends on {', '.join(sources)}, and an export would freeze {rest}"
        )

    def __reduce__(self) -> tuple[type, tuple[Collection[str]]]:
        return type(self), (self.sources,)


def memory_error(names: Iterable[str], reason: str = "") -> InputError:
    return InputError(
        f"The policy keeps memory in {', '.join(names)}: calls change that, and later actions depend on it. "
        f"An export would freeze it{reason}. Make it a state that the policy takes and returns (for a plain "
        "module or function, with example_state=), or stop changing it in eval mode. If it is a queue of "
        "planned actions, return the whole chunk instead, and pass --set chunk_steps=N or --set ensemble=M."
    )


def examine(
    root: Any, call: Callable[[], Any], outcome: Outcome, suspects: Mapping[str, Sequence[Any]] = {}
) -> Purity:
    """Find the memory of `call`, which acts with the module, function or wrapper `root` on fixed inputs.

    `suspects` names slots that other calls change, with values that those have given them.

    Raises:
        FrozenReadingError: Its action depends on a clock, or on random numbers from Python or numpy.
    """
    with own_randomness():
        untouched = slots_of(root, (), {})
        with watching() as watch:
            call()  # which also builds whatever is built once
        policy = Examined(root, watch)
        before, readings = policy.slots(), Readings()
        with standing_in(readings, before):
            call()
        after = policy.slots()
        steady = {name: before[name].value for name in changed_slots(before, after)}
        once = {name: untouched[name].value for name in changed_slots(untouched, before)}
        once |= dict.fromkeys(created_slots(untouched, slots_of(root, (), {})), ABSENT)
        if not (steady or once or suspects or readings.sources):
            return Purity(watch)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outcomes = (outcome, lambda _: contents(list(trees.leaves(call()).values())))
            trials = Trials(policy, outcomes, after, steady)
            causes = trials.causes()
            causes += trials.first_call_causes({name: x for name, x in once.items() if name not in steady})
            for name, values in suspects.items():
                others = [*values, *(with_numbers(value, 0.37) for value in values if is_array(value))]
                if name not in causes and any(trials.first_call_causes({name: value}) for value in others):
                    causes.append(name)
    if read := [name for name in causes if name.startswith((CLOCK, CHANCE))]:
        raise FrozenReadingError(read)
    if keys := [name for name in causes if name in trials.looked_up]:  # as state, it would match no key
        raise memory_error(keys)
    remembered = {name: after[name].value if name in after else None for name in causes}
    changed = {name: [value, after[name].value] for name, value in (once | steady).items() if name in after}
    return Purity(watch, remembered, list(steady), changed)
