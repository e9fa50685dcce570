"""Which policy gave out each state that clients carry, so that none is fed to another after a reload.

A client sends back only the state's numbers, so the server knows a state by their hash.
"""

import hashlib
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.trace import Arrays
from policyport.serving.model import Model

MAX_STATES = 2**17  # of one model that no client has sent back yet, and as many that one has

# Takes the arguments of `IssuedStates.advance`, which on Ray runs in another process.
Advance = Callable[[str, str, list[bytes], list[bytes]], list[int]]
_Issuers = OrderedDict[bytes, tuple[str, ...]]  # the policies that gave out each state, oldest state first


class IssuedStates:
    """Records which policies gave out each state. It is safe to call from several threads."""

    def __init__(self) -> None:
        # Apart, so that busy episodes do not push out the state of a slow one. Spent ones may be sent again.
        self._unspent: dict[str, _Issuers] = defaultdict(OrderedDict)
        self._spent: dict[str, _Issuers] = defaultdict(OrderedDict)
        self._lock = threading.Lock()

    def advance(self, name: str, policy: str, given: list[bytes], issued: list[bytes]) -> list[int]:
        """Note a step of the model `name`. Returns the rows whose state only another policy gave out."""
        with self._lock:
            unspent, spent = self._unspent[name], self._spent[name]
            issuers = (unspent.get(state, ()) + spent.get(state, ()) for state in given)
            if foreign := [row for row, found in enumerate(issuers) if found and policy not in found]:
                return foreign
            for state in given:
                _add(spent, state, unspent.pop(state, ()))
            for state in issued:
                _add(unspent, state, (policy,))
        return []


def act_on_carried_state(model: Model, inputs: Mapping[str, np.ndarray], advance: Advance) -> Arrays:
    """Take a step for a client that carries the state itself."""
    outputs = model.act(inputs)
    if states := model.signature.having(Role.STATE):
        given = _hashes(states, inputs) if states[0].name in inputs else []
        issued = _hashes(model.signature.having(Role.NEXT_STATE), outputs)
        if rows := advance(model.name, model.policy_id, given, issued):
            raise InputError(
                f"{model.name} was replaced, and the state in row {', '.join(map(str, rows[:8]))} is the "
                "memory of another policy than the one that serves now. Begin a new episode: leave out the "
                "state, or send zeros in that row."
            )
    return outputs


def _add(issuers: _Issuers, state: bytes, policies: tuple[str, ...]) -> None:
    if state and policies:
        issuers[state] = tuple({*issuers.pop(state, ()), *policies})
        if len(issuers) > MAX_STATES:
            issuers.popitem(last=False)


def _hashes(specs: Sequence[TensorSpec], arrays: Mapping[str, np.ndarray]) -> list[bytes]:
    """Hash each row. Zeros start an episode of any policy, and get no hash."""
    parts = [arrays[spec.name] for spec in specs]
    rows = np.concatenate([x.reshape(len(x), -1) for x in parts], axis=1, dtype=np.float32)
    rows += 0  # some clients' JSON drops the sign of a zero
    return [hashlib.sha256(row.tobytes()).digest()[:12] if row.any() else b"" for row in rows]
