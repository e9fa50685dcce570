"""Pieces of C syntax, and the rules that keep names from users' files from becoming code."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.names import identifiers
from policyport.graph.primitives import BOOL, BYTE, FLOAT, INT, LONG

HALF_BITS, SIGNED_BYTE = np.dtype("uint16"), np.dtype("int8")  # only weights have these
C_TYPES = {
    FLOAT: "float",
    INT: "int32_t",
    LONG: "int64_t",
    BOOL: "uint8_t",
    BYTE: "uint8_t",
    HALF_BITS: "uint16_t",
    SIGNED_BYTE: "int8_t",
}

_CACHE_LINE_FLOATS, _MANY_ROWS, _LARGEST_UNROLLED = 16, 16, 25

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t char32_t char8_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
    typeof typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
    int32_t int64_t uint8_t size_t complex imaginary errno linux unix i386 math_errhandling noreturn stdin
    stdout stderr near far I NULL NAN EOF INFINITY BUFSIZ MAXFLOAT CLOCKS_PER_SEC
""".split()  # noqa: SIM905
# The families of macros that the compiler and the standard headers define.
_MACROS = re.compile(
    r"_[A-Z_].*|(M|FP|FE|FLT|DBL|LDBL|MATH|EXIT|SEEK|FD|MB|HUGE|SNAN)_[A-Z0-9][A-Z0-9_a-z]*|SNAN[FL]?\w*"
    r"|(U?INT|SIZE|RAND|PTRDIFF|WCHAR|WINT|SIG_|[US]?CHAR|U?SHRT|U?L?LONG)\w*_(MIN|MAX|WIDTH|BIT)"
    r"|(BIG|LITTLE|PDP)_ENDIAN|BYTE_ORDER|NFDBITS|W(NOHANG|UNTRACED|STOPPED|EXITED|CONTINUED|NOWAIT)"
)


def check_prefix(prefix: str) -> str:
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise InputError(
            f"The prefix {prefix!r} cannot start a C name. "
            "Use a letter, and then letters, digits or underscores, as in --prefix walker."
        )
    return prefix


def member_names(names: Iterable[str], prefix: str) -> list[str]:
    """Name a struct member for each tensor: by its own name, unless C or C++ has another use for that."""
    own = re.compile(rf"{prefix.upper()}_[A-Z_]+|{prefix}_(inputs|state|outputs)")

    def usable(name: str) -> str:
        return f"t_{name}" if name in _KEYWORDS or _MACROS.fullmatch(name) or own.fullmatch(name) else name

    # Cleaning comes first, since it can turn a harmless name into a keyword.
    return identifiers(map(usable, identifiers(names)))


def comment(text: str) -> str:
    """Return a comment that no text can close, continue on the next line, or hide from a reader."""
    return "/* " + re.sub(r"[^ -~]|[*?\\]", "_", text) + " */"


def string(text: str) -> str:
    """Return a string literal that no text can close, or break at a space."""
    escaped = re.sub(rb"[^\w./-]", lambda found: b"\\%03o" % found[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def literal(value: float | np.generic, dtype: np.dtype = FLOAT) -> str:
    if dtype == LONG:
        return "INT64_MIN" if int(value) == -(2**63) else f"INT64_C({int(value)})"
    if dtype != FLOAT:
        return "INT32_MIN" if int(value) == -(2**31) else str(int(value))
    number = np.float32(value)
    if not np.isfinite(number):
        return "NAN" if np.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    # The fewest digits that read back exactly. Unlike `str`, these ignore numpy's print options.
    plain = number == 0 or 1e-4 <= abs(number) < 1e7
    return f"{(np.format_float_positional if plain else np.format_float_scientific)(number, trim='0')}f"


def integer_kernel(dtype: np.dtype) -> tuple[str, str]:
    """Give the start of the names of the functions on integers of this type, and the kernel that has them."""
    return ("pp_long", "longs.h") if dtype == LONG else ("pp_int", "integers.h")


def indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def counters(shape: Sequence[int], letter: str = "i") -> list[str]:
    """Name a loop counter for each axis. One of size 1 needs no loop."""
    return [f"{letter}{axis}" if size > 1 else "0" for axis, size in enumerate(shape)]


def block(head: str, body: Sequence[str]) -> list[str]:
    return [head, *indent(body)] if head and len(body) == 1 else [f"{head} {{".lstrip(), *indent(body), "}"]


def loops(shape: Sequence[int], body: Sequence[str], letter: str = "i", is_shared: bool = False) -> list[str]:
    """Put `body` inside a loop for each of `counters(shape, letter)`. Tasks share the longest axis."""
    lines, names = list(body), counters(shape, letter)
    if is_shared and max(shape, default=1) == 1:
        return block("if (part.index == 0)", lines)
    shared = names[shape.index(max(shape))] if is_shared else None
    for size, name in reversed(list(zip(shape, names, strict=True))):
        if size > 1:
            lines = block(f"for ({_span(name, size, 1, name == shared)}; {name}++)", lines)
    return lines


def window_loops(shape: Sequence[int], body: Sequence[str]) -> list[str]:
    """Repeat `body` for each of `counters(shape, "k")`. The compiler is told to unroll a small window."""
    lines = loops(shape, body, "k")
    is_small = math.prod(shape) <= _LARGEST_UNROLLED
    return [re.sub(r"^( *)for ", r"\1PP_UNROLL for ", line) for line in lines] if is_small else lines


def vector_loops(shape: Sequence[int], body: Sequence[str], is_shared: bool = False) -> list[str]:
    """Repeat `body` for each vector of each row. That starts at `n`, and has no lanes past the row's end."""
    *outer, count = shape
    shares_rows = is_shared and max(outer, default=0) > min(max(count // _CACHE_LINE_FLOATS, 1), _MANY_ROWS)
    span = _span("n", count, _CACHE_LINE_FLOATS, is_shared and not shares_rows)
    return loops(outer, block(f"for ({span}; n += PP_LANES)", body), is_shared=shares_rows)


def part(parts: int) -> str:
    """Give the argument that tells a kernel which part of its step to do."""
    return "part" if parts > 1 else "pp_whole()"


def _span(name: str, size: int, unit: int, is_shared: bool) -> str:
    if not is_shared:
        return f"int {name} = 0; {name} < {size}"
    start, end = (f"pp_part_{side}(part, {size}, {unit})" for side in ("start", "end"))
    return f"int {name} = {start}, end = {end}; {name} < end"
