"""Format the shell commands that messages and reports show, for Windows as well as for Linux and macOS."""

import json
import os
import re
import shlex
import sys
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path, PurePath

DISTRIBUTION = "sb3-dqn-lessons"
WINDOWS = os.name == "nt"
# What sh, PowerShell and cmd all accept without quotes, and what they all accept between double quotes.
_BARE = re.compile(r"[\w+=:,./-]+")
_QUOTABLE = re.compile(r"[\w+=:,./ '()\[\]{}@#*?~;&|<>^-]+")


def format_command(*arguments: str | PurePath) -> str:
    """Return a command to paste into a shell. On Windows, an argument that needs escaping is written for PowerShell."""
    line = " ".join(
        _quote_argument(argument.as_posix() if isinstance(argument, PurePath) else argument) for argument in arguments
    )
    return f"& {line}" if WINDOWS and line.startswith(("'", '"')) else line  # PowerShell's call operator.


def _quote_argument(argument: str) -> str:
    if _BARE.fullmatch(argument):
        return argument
    if _QUOTABLE.fullmatch(argument):
        return f'"{argument}"'
    # PowerShell takes curly quotes for straight ones.
    return "'" + re.sub("(['\u2018-\u201b])", r"\1\1", argument) + "'" if WINDOWS else shlex.quote(argument)


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Raise ``ModuleNotFoundError`` unless ``modules``, which ``feature`` needs and ``extra`` installs, are present."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise ModuleNotFoundError(
            f"{feature} requires {' and '.join(missing)}. Run: {format_install_command(extra)}", name=missing[0]
        )


def format_install_command(extra: str) -> str:
    """Return the command that installs ``extra`` from where this package came from, since it is not on PyPI."""
    pip = Path(sys.executable), "-m", "pip", "install"
    checkout = Path(__file__).parents[2]
    if (checkout / "setup.cfg").is_file():
        return format_command(*pip, "-e", f"{checkout.as_posix()}[{extra}]")
    origin = json.loads(distribution(DISTRIBUTION).read_text("direct_url.json") or "{}")
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin.get("url")
    return format_command(*pip, f"{DISTRIBUTION}[{extra}]" + (f" @ {url}" if url else ""))
