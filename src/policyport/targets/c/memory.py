"""Placing temporary buffers in one workspace, where those that are never alive together overlap."""

from collections.abc import Mapping
from dataclasses import dataclass

from policyport.targets.c.text import C_TYPES
from policyport.targets.c.views import Buffer

ALIGNMENT = 64


@dataclass(frozen=True)
class Plan:
    offsets: Mapping[Buffer, int]  # in bytes
    size: int  # with room to align whatever buffer the caller gives


def plan(lives: Mapping[Buffer, range]) -> Plan:
    """Each C type gets a region of its own, since compilers assume that different types never overlap."""
    offsets: dict[Buffer, int] = {}
    end = 0
    for kind in dict.fromkeys(C_TYPES.values()):
        region = {buffer: life for buffer, life in lives.items() if C_TYPES[buffer.dtype] == kind}
        offsets |= _place(region, end)
        end = max((offsets[buffer] + _bytes(buffer) for buffer in region), default=end)
    return Plan(offsets, end + ALIGNMENT)


def _place(lives: Mapping[Buffer, range], start: int) -> dict[Buffer, int]:
    """The largest first, each in the first gap between the buffers that live at the same time."""
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=_bytes, reverse=True):
        life = lives[buffer]
        rivals = [
            other for other in offsets if lives[other].start < life.stop and life.start < lives[other].stop
        ]
        offset = start
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + _bytes(buffer) <= offsets[rival]:
                break
            offset = max(offset, offsets[rival] + _bytes(rival))
        offsets[buffer] = offset
    return offsets


def _bytes(buffer: Buffer) -> int:
    return -(-buffer.size * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
