"""The fact of what an episode starts from, for memory that no `reset` of the policy's sets."""

from collections.abc import Collection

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
    """Settle what the memory in `names` starts from, which the methods `resets` leave as it is."""
    if resets:
        methods = ", ".join(f"{name}()" for name in resets)
        why = f"{methods} does not set that to a fixed value. An export starts all of its memory anew"
    else:
        why = "that is not blank, and no reset() tells how an episode starts"
    where = (
        f"The policy keeps memory in {', '.join(names)}, but {why}. Say saved if the policy has not acted "
        "since it was built, or give it a reset() that sets this memory."
    )
    return facts.settle(INITIAL_MEMORY, where, "saved", _CHOICES) == "zeros"
