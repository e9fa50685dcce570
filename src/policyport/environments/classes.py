"""Knowing a framework's objects by the names of their classes, without importing it."""


def kinds(thing: object) -> set[str]:
    """The names of the class of `thing` and of all its bases."""
    return {base.__name__ for base in type(thing).__mro__}


def comes_from(thing: object, *packages: str) -> bool:
    """Whether the class of `thing`, or one of its bases, is defined in one of `packages`."""
    return any(str(base.__module__).partition(".")[0] in packages for base in type(thing).__mro__)
