"""Knowing a framework's objects by the names of their classes, without importing it."""

from __future__ import annotations


def kinds(thing: object) -> set[str]:
    """The names of the class of `thing` and of all its bases."""
    return {base.__name__ for base in type(thing).__mro__}
