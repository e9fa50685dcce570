"""Compiling C source for this machine, once: libraries are kept in the user's cache."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from policyport.contract.errors import InputError, as_input_error
from policyport.contract.names import printable
from policyport.contract.targets import WEIGHTS_SUFFIX
from policyport.files.reading import sha256
from policyport.shell import command_line, split_command

MAX_CACHE_BYTES = 2**30

FLAGS = ("-std=c99", "-O2", "-shared", "-fno-math-errno")
# Windows needs neither flag, and a clang that links with Microsoft's libraries refuses both.
_SUFFIX, _SYSTEM_FLAGS = (".dll", ()) if sys.platform == "win32" else (".so", ("-fPIC", "-lm"))
ZIG_CC = (sys.executable, "-m", "ziglang", "cc")  # the compiler of the wasm extra
_SYSTEM_COMPILERS = {"win32": "MinGW-w64's gcc", "darwin": "Apple's clang (xcode-select --install)"}
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part", "isa")


def load_library(source: bytes, beside: Path | None = None) -> ctypes.CDLL:
    """Compile and load `source`. If it was read from the C file `beside`, it gets that file's weights."""
    compiler, weights = find_compiler(), beside and beside.with_suffix(WEIGHTS_SUFFIX)
    weights = weights if weights and weights.is_file() else None
    recipe = repr((compiler, _version(compiler), FLAGS, _cpu(), weights and sha256(weights))).encode()
    key, cache = hashlib.sha256(recipe + hashlib.sha256(source).digest()).hexdigest()[:32], cache_folder()
    with suppress(OSError):  # unreadable, or just evicted by another process
        for library in cache.glob(f"{key}-*{_SUFFIX}"):
            if library.name == _name(key, library):  # loading a truncated library would crash
                with suppress(OSError):
                    os.utime(library)  # so that it is the last to be evicted
                return ctypes.CDLL(str(library))
    with tempfile.TemporaryDirectory(prefix="policyport-", ignore_cleanup_errors=True) as scratch:
        if weights:
            shutil.copyfile(weights, Path(scratch) / f"policy{WEIGHTS_SUFFIX}")
        built = _compile(compiler, source, Path(scratch) / f"{key}{_SUFFIX}")
        try:
            library = cache / _name(key, built)
            _keep(built, library)
            return ctypes.CDLL(str(library))
        except OSError:  # a cache that cannot be written, or run from, only costs time
            return ctypes.CDLL(str(built))


def _name(key: str, library: Path) -> str:
    return f"{key}-{sha256(library)[:16]}{_SUFFIX}"


def find_compiler() -> tuple[str, ...]:
    """Find the command in CC, or else the first usual compiler on the PATH, or else the wasm extra's."""
    chosen = _words_of_cc()
    for name in chosen[:1] or ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return (path, *chosen[1:])
    if chosen:
        raise InputError(
            f"Running the c target needs a C compiler, but CC names '{chosen[0]}', which was not found. "
            "Unset CC, or set it to a gcc or clang, with double quotes around a path that has spaces."
        )
    if importlib.util.find_spec("ziglang"):
        return ZIG_CC
    usual = _SYSTEM_COMPILERS.get(sys.platform, "gcc or clang (on Debian: apt install gcc)")
    raise InputError(
        "Running the c target needs a C compiler, but cc, gcc and clang were not found. Install one, in your "
        f'clone of policyport, with: pip install ".[wasm]". Or install {usual}, or set CC to a compiler.'
    )


def _words_of_cc() -> list[str]:
    command = os.environ.get("CC", "").strip()
    if command and shutil.which(command):  # a path alone needs no quotes
        return [command]
    with as_input_error("CC cannot be read as a command", "Check its quotes."):
        return split_command(command)


def cache_folder() -> Path:
    root = os.environ.get("POLICYPORT_CACHE") or platformdirs.user_cache_dir("policyport")
    return Path(root).absolute() / "c"


def _compile(compiler: tuple[str, ...], source: bytes, library: Path) -> Path:
    file = library.with_name("policy.c")
    file.write_bytes(source)
    chosen_in_cc = any(word.startswith(("-march=", "-mcpu=")) for word in compiler)
    for tuning in [[]] if chosen_in_cc else [_native(compiler), []]:  # a compiler may not know the processor
        command = [*compiler, *FLAGS, *tuning, file.as_posix(), "-o", str(library), *_SYSTEM_FLAGS]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode == 0:
            return library
    raise InputError(
        f"{command_line(*compiler)} could not compile the policy ({failure_cause(result)}). "
        "Set CC to a gcc or clang that builds programs for this machine."
    )


def failure_cause(result: subprocess.CompletedProcess[str]) -> str:
    """Pick the line of a compiler's output that says why it failed."""
    lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
    return printable(next((line for line in lines if "error" in line), lines[-1])[:300])


def _native(compiler: tuple[str, ...]) -> list[str]:
    """Return the flags that build for this machine's own processor."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return ["-mcpu=native"]
    if sys.platform == "win32" and b"clang" not in _version(compiler):
        # There gcc spills AVX registers with aligned moves, to a stack that it has not aligned.
        return ["-march=native", "-Wa,-muse-unaligned-vector-move"]
    return ["-march=native"]


def _keep(built: Path, library: Path) -> None:
    """Copy a library into the cache, so that other processes see all of it or none."""
    library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as staging:
        Path(shutil.copy(built, staging)).replace(library)
    with suppress(OSError):  # another process may be evicting too
        _evict(library)


def _evict(newest: Path) -> None:
    """Remove the libraries that were used longest ago, until the rest fit the limit."""
    total = newest.stat().st_size
    others = set(newest.parent.glob(f"*{_SUFFIX}")) - {newest}
    for other in sorted(others, key=os.path.getmtime, reverse=True):
        total += other.stat().st_size
        if total > MAX_CACHE_BYTES:
            other.unlink()


@functools.cache
def _version(compiler: tuple[str, ...]) -> bytes:
    return subprocess.run([*compiler, "--version"], capture_output=True, check=False).stdout


@functools.cache
def _cpu() -> str:
    """Describe what tells this processor from another one that shares the cache."""
    try:
        first = Path("/proc/cpuinfo").read_text(errors="replace").split("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
    return platform.machine() + "".join(line for line in first.splitlines() if line.startswith(_CPU_FIELDS))
