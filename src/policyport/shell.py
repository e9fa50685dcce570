"""Commands as this system's shell spells them: cmd.exe on Windows, and sh elsewhere."""

import os
import re
import shlex
import sys

_PLAIN_IN_CMD = re.compile(r"[\w@+=:./\\-]+")


def command_line(*words: str | os.PathLike[str]) -> str:
    """Join `words` into a command that a user can paste."""
    texts = [os.fspath(word) for word in words]
    return " ".join(map(_quoted_for_cmd if sys.platform == "win32" else shlex.quote, texts))


def split_command(command: str) -> list[str]:
    """Split a command into its words. Raises ValueError if a quote is left open."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape, lexer.quotes = "", '"'
    return list(lexer)


def _quoted_for_cmd(text: str) -> str:
    if _PLAIN_IN_CMD.fullmatch(text):
        return text
    # Programs read backslashes before a quote as escapes, and a doubled quote as one.
    escaped = re.sub(r'(\\+)(?=["%]|\Z)', r"\1\1", text).replace('"', '""')
    # cmd.exe expands %NAME% also between quotes, but not with quotes inside the name.
    return "%".join(f'"{part}"' for part in escaped.split("%"))
