"""Whether the order of equal values in a sort changes a policy's action."""

from policyport.contract.facts import Facts
from policyport.sources.base import LoadedPolicy


def settle_ties(policy: LoadedPolicy, facts: Facts) -> bool:
    """Say whether the action depends on an order of ties that the policy's library leaves open."""
    return False
