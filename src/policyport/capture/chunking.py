"""Playing the chunks that a bare network plans, as `--set chunk_steps` and `--set ensemble` ask."""

from dataclasses import dataclass, replace

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.settings import CHUNK_STEPS, ENSEMBLE
from policyport.contract.signature import CHUNK
from policyport.contract.spaces import Box, Leaf, Space
from policyport.sources.base import Options
from policyport.steps.base import Step
from policyport.steps.chunks import ActionQueue, TemporalEnsemble, asked_playing, require_within_chunk


@dataclass(frozen=True)
class Chunking:
    action: Box  # one of a chunk, as the network returns it
    length: int
    played: int
    coefficient: float | None
    gives_chunk: bool

    def steps(self, action: Leaf) -> list[Step]:
        """List the steps from a chunk to one action, where any head has turned each into an `action`."""
        queue = ActionQueue(action, self.length, self.played, self.gives_chunk)
        if self.coefficient is None:
            return [queue]
        if action.dtype != "float32":
            raise InputError(
                f"--set ensemble averages numbers, and these actions are choices. Use {CHUNK_STEPS}."
            )
        return [TemporalEnsemble(action, self.length, self.coefficient), queue]


def asked_chunking(returned: Space, options: Options) -> Chunking | None:
    """Read how the user wants `returned`, the network's action, played. None where it is one action."""
    played, coefficient = asked_playing(options.settings)
    if played is None and coefficient is None:
        return None
    flag = f"--set {(ENSEMBLE if played is None else CHUNK_STEPS).name}"
    if not isinstance(returned, Box) or len(returned.shape) < (2 if returned.dtype == "float32" else 1):
        raise InputError(
            f"{flag} needs one tensor of [batch, time, actions], but for each row the network returns "
            f"{spaces.describe(returned)}. Return the whole chunk, or name it with --set action."
        )
    length, *shape = returned.shape
    require_within_chunk(played or 1, length)
    action = replace(returned, shape=tuple(shape), low=returned.low.min(0), high=returned.high.max(0))
    return Chunking(action, length, played or 1, coefficient, CHUNK in options.request.outputs)
