"""The names in a file from torch.save, read without PyTorch and without its tensors."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from policyport.files.pickles import MAX_PICKLE_BYTES, Inert, read_inert
from policyport.files.reading import head, open_archive, zip_members

_OLD_FORMAT = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # a pickle of its magic number
_HEADER_PICKLES = 3


def torch_outline(path: Path) -> dict[Any, dict[Any, Any]]:
    """Give the keys of the dict that the file holds, each with its own. Anything else gives none."""
    if not path.is_file():
        return {}
    member = next((name for name in zip_members(path) if name.endswith("/data.pkl")), None)
    saved = None
    with suppress(Exception):  # loading the file reports what is wrong with it
        if member:
            with open_archive(path) as archive:
                saved = read_inert(archive.read(member))
        elif head(path).startswith(_OLD_FORMAT):
            saved = read_inert(head(path, MAX_PICKLE_BYTES), skipped=_HEADER_PICKLES)
    return {key: _entries(part) for key, part in _entries(saved).items()}


def _entries(value: Any) -> dict[Any, Any]:
    return value.items if isinstance(value, Inert) else value if isinstance(value, dict) else {}
