"""The fact of what an episode starts from, for memory that no `reset` of the policy's sets."""

from collections.abc import Collection

from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.settings import Setting, one_of

_CHOICES = ("saved", "zeros")
INITIAL_MEMORY = Setting(
    "initial_memory",
    "saved",
    one_of(*_CHOICES),
    "whether an episode starts from the memory as it is now (saved), or from zeros",
)


def starts_from_zeros(facts: Facts, names: Collection[str], resets: Collection[str]) -> bool:
    """Settle what the memory in `names` starts from, which the methods `resets` do not fix."""
    if resets:
        methods = ", ".join(f"{name}()" for name in resets)
        why = (
            f"{methods} leaves that as it is, draws it, or takes it from an argument. An export starts all "
            "of its memory from fixed values, and can take any other start only as a part of the observation"
        )
    else:
        why = "that is not blank, and no reset() tells how an episode starts"
    where = (
        f"The policy keeps memory in {', '.join(names)}, but {why}. Say saved if the policy has not acted "
        "since it was built, or give it a reset() that sets this memory."
    )
    return facts.settle(INITIAL_MEMORY, where, "saved", _CHOICES) == "zeros"


def keep_as_saved(facts: Facts, resets: Collection[str]) -> None:
    """Settle that what the methods `resets` change, and no step does, stays as the policy holds it now."""
    problem = (
        f"{', '.join(f'{name}()' for name in resets)} changes something that the action depends on and that "
        "no step changes, such as a goal. An export holds one value of it for all episodes."
    )
    where = f"{problem} Say saved for the one that it has now, or move it into the observation."
    if facts.settle(INITIAL_MEMORY, where, "saved", ["saved"]) != "saved":
        raise InputError(f"{problem} Set it as you want it, and pass --set initial_memory=saved.")
