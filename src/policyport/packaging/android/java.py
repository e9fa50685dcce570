"""Pieces of Java syntax, and the rules that keep names from users' files from becoming code."""

import re
from collections.abc import Iterable

from policyport.contract.errors import InputError
from policyport.contract.names import identifiers

_KEYWORDS = """
    _ abstract assert boolean break byte case catch char class const continue default do double else enum
    extends false final finally float for goto if implements import instanceof int interface long native new
    null package private protected public return short static strictfp super switch synchronized this throw
    throws transient true try void volatile while
""".split()  # noqa: SIM905


def variables(names: Iterable[str]) -> list[str]:
    """Make a distinct camelCase name for each tensor. None starts with a capital, so none hides a class."""
    return identifiers(map(_camel_case, identifiers(names)), _KEYWORDS)


def _camel_case(identifier: str) -> str:
    joined = re.sub(r"_+([a-z])", lambda match: match[1].upper(), identifier.lstrip("_"))
    return joined[:1].lower() + joined[1:]


def default_package(name: str) -> str:
    return f"policyport.{identifiers([name.lower()], _KEYWORDS)[0]}"


def check_package(package: str) -> str:
    parts = package.split(".")
    if len(parts) < 2 or parts[0] == "java" or parts != identifiers(parts, _KEYWORDS):
        raise InputError(f"{package!r} is not a Java package for Android. Give one like com.example.walker.")
    return package


def string(text: str) -> str:
    return f'"{"".join(map(_escaped, text))}"'


def _escaped(char: str) -> str:
    if char.isascii():  # never \\u for these: javac would turn it back into a quote or a line break
        return char if char.isprintable() and char not in '"\\' else f"\\{ord(char):03o}"
    units = char.encode("utf-16-be", "surrogatepass").hex()
    return "".join(f"\\u{units[start : start + 4]}" for start in range(0, len(units), 4))


def comment(text: str) -> str:
    """Replace whatever could close a Javadoc comment, or start an escape, a tag or HTML in it."""
    return re.sub(r"[^ -~]|[*\\@<>&{}]", "_", text)


def ints(values: Iterable[int]) -> str:
    return f"new int[] {{{', '.join(str(int(value)) for value in values)}}}"
