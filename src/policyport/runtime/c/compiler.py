"""Compiling C source for this machine, once: libraries are kept in the user's cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from policyport.contract.errors import InputError
from policyport.contract.names import printable
from policyport.files.reading import sha256

MAX_CACHE_BYTES = 2**30

_FLAGS = ("-std=c99", "-O2", "-fPIC", "-shared", "-fno-math-errno")
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part", "isa")


def load_library(source: bytes) -> ctypes.CDLL:
    compiler = find_compiler()
    recipe = repr((compiler, _version(compiler), _FLAGS, _cpu())).encode()
    key, cache = hashlib.sha256(recipe + hashlib.sha256(source).digest()).hexdigest()[:32], cache_folder()
    with suppress(OSError):  # unreadable, or just evicted by another process
        for library in cache.glob(f"{key}-*.so"):
            if library.name == _name(key, library):  # loading a truncated library would crash
                with suppress(OSError):
                    os.utime(library)  # so that it is the last to be evicted
                return ctypes.CDLL(str(library))
    with tempfile.TemporaryDirectory(prefix="policyport-", ignore_cleanup_errors=True) as scratch:
        built = _compile(compiler, source, Path(scratch) / f"{key}.so")
        try:
            library = cache / _name(key, built)
            _keep(built, library)
            return ctypes.CDLL(str(library))
        except OSError:  # a cache that cannot be written, or run from, only costs time
            return ctypes.CDLL(str(built))


def _name(key: str, library: Path) -> str:
    return f"{key}-{sha256(library)[:16]}.so"


def find_compiler() -> tuple[str, ...]:
    """The command in CC, or else the first usual compiler on the PATH."""
    chosen = shlex.split(os.environ.get("CC", ""))
    for name in chosen[:1] or ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return (path, *chosen[1:])
    problem = f"CC names {chosen[0]!r}, which was not found" if chosen else "cc, gcc and clang were not found"
    raise InputError(
        f"Running the c target needs a C compiler, but {problem}. "
        "Install gcc or clang (on Debian: apt install gcc), or set CC to one."
    )


def cache_folder() -> Path:
    return (
        Path(os.environ.get("POLICYPORT_CACHE") or platformdirs.user_cache_dir("policyport")).absolute() / "c"
    )


def _compile(compiler: tuple[str, ...], source: bytes, library: Path) -> Path:
    file = library.with_name("policy.c")
    file.write_bytes(source)
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    chosen_in_cc = any(word.startswith(("-march=", "-mcpu=")) for word in compiler)
    for tuning in [[]] if chosen_in_cc else [[native], []]:  # not every compiler knows every processor
        command = [*compiler, *_FLAGS, *tuning, str(file), "-o", str(library), "-lm"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode == 0:
            return library
    lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
    cause = next((line for line in lines if "error" in line), lines[-1])
    raise InputError(
        f"{compiler[0]} could not compile the policy ({printable(cause[:300])}). "
        "Set CC to a gcc or clang that builds programs for this machine."
    )


def _keep(built: Path, library: Path) -> None:
    """Other processes see the whole library or none of it."""
    library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as staging:
        Path(shutil.copy(built, staging)).replace(library)
    with suppress(OSError):  # another process may be evicting too
        _evict(library)


def _evict(newest: Path) -> None:
    """Remove the libraries that were used longest ago, until the rest fit the limit."""
    total = newest.stat().st_size
    for other in sorted(set(newest.parent.glob("*.so")) - {newest}, key=os.path.getmtime, reverse=True):
        total += other.stat().st_size
        if total > MAX_CACHE_BYTES:
            other.unlink()


@functools.cache
def _version(compiler: tuple[str, ...]) -> bytes:
    return subprocess.run([*compiler, "--version"], capture_output=True, check=False).stdout


@functools.cache
def _cpu() -> str:
    """What tells this processor from another one that shares the cache."""
    try:
        first = Path("/proc/cpuinfo").read_text(errors="replace").split("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
    return platform.machine() + "".join(line for line in first.splitlines() if line.startswith(_CPU_FIELDS))
