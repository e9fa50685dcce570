"""The zip file that torch.jit.save writes, read as text before any of it runs."""

import io
import re
import zipfile
from contextlib import AbstractContextManager
from pathlib import Path

from policyport.contract.errors import InputError, as_input_error
from policyport.files.reading import open_archive

_FILE_OPS = re.compile(rb"\b(?:torch|ops\s*\.\s*aten)\s*\.\s*(save|from_file)\b")
# A trace on a GPU writes the device into the code, where map_location does not reach.
_ON_THE_CPU = {
    re.compile(rb'"(?:cuda|mps|xpu)(?::\d+)?"'): b'"cpu"',
    re.compile(rb"\btorch\.cuda(?=\()"): b"torch.cpu",
}


def facts(path: Path) -> dict[str, str]:
    with _reading(str(path)), open_archive(path) as archive:
        code = b"\n".join(_code(archive).values()).decode(errors="replace")
        weights = sum(member.file_size for member in archive.infolist() if "/data/" in member.filename)
    return {
        "classes": ", ".join(dict.fromkeys(re.findall(r"^class (\w+)\(Module\)", code, re.MULTILINE))),
        "weights": f"{weights:,} bytes",
        "needs": "--obs-shape or --env, since the file does not say what it takes",
    }


def for_the_cpu(data: bytes, origin: str) -> bytes:
    """Return the archive with no accelerator named in its code. Refuse one whose code touches files."""
    with _reading(origin), zipfile.ZipFile(io.BytesIO(data)) as archive:
        code = _code(archive)
        if used := sorted({name.decode() for text in code.values() for name in _FILE_OPS.findall(text)}):
            raise InputError(
                f"{origin} has ops that read or write files: {', '.join(f'torch.{name}' for name in used)}. "
                "A policy only computes. Take them out and save it again."
            )
        moved = {name: _moved(text) for name, text in code.items()}
        if moved == code:
            return data
        rewritten = io.BytesIO()
        with zipfile.ZipFile(rewritten, "w") as copy:
            for name in archive.namelist():
                copy.writestr(name, moved.get(name) or archive.read(name))
    return rewritten.getvalue()


def _code(archive: zipfile.ZipFile) -> dict[str, bytes]:
    return {name: archive.read(name) for name in archive.namelist() if name.lower().endswith(".py")}


def _moved(code: bytes) -> bytes:
    for pattern, replacement in _ON_THE_CPU.items():
        code = pattern.sub(replacement, code)
    return code


def _reading(origin: str) -> AbstractContextManager[None]:
    return as_input_error(f"{origin} is a damaged TorchScript file", "Copy or download it again.")
