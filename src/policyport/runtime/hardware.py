"""What a target runs on: how many threads, and for ONNX which of onnxruntime's execution providers."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from numbers import Integral

from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note

_MOST_THREADS = 256


@dataclass(frozen=True)
class Hardware:
    threads: int = 1
    provider: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.threads, Integral) and 1 <= self.threads <= _MOST_THREADS):
            raise InputError(f"--threads must be from 1 to {_MOST_THREADS}, not {self.threads!r}.")
        object.__setattr__(self, "threads", int(self.threads))  # some engines take no numpy integer

    def require_fits(self, targets: Collection[str]) -> None:
        if self.provider is not None and "onnx" not in targets:
            raise InputError(f"--provider is for the target onnx, not {', '.join(targets)}. Leave one out.")

    def of(self, target: str) -> "Hardware":
        """Give what applies to one of several targets."""
        return self if target == "onnx" else replace(self, provider=None)


ONE_CORE = Hardware()


@dataclass(frozen=True)
class ProviderShare:
    """How much of the graph a provider took. onnxruntime runs the rest on the CPU."""

    provider: str
    taken: int
    nodes: int

    def __str__(self) -> str:
        rest = "" if self.taken == self.nodes else " The others run on the CPU."
        return f"{self.provider} took {self.taken:,} of the graph's {self.nodes:,} nodes.{rest}"

    @property
    def finding(self) -> Finding:
        return note("provider", str(self), target="onnx")


def share_of(runner: object) -> ProviderShare | None:
    return getattr(runner, "provider_share", None)
