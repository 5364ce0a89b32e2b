"""`python -m cuda_pinned.run COMMAND [ARGUMENT]...` runs a command with the preloaded library.

The command takes this process's place, so its signals and its exit status are its own.
"""

import os
import signal
import sys

from cuda_pinned._errors import Error
from cuda_pinned._preload import library

_USAGE = """usage: python -m cuda_pinned.run COMMAND [ARGUMENT]...

Runs COMMAND, and whatever it starts, with libcudart's large copies and pinned allocations sped up.
Set CUDA_PINNED_PRELOAD_REPORT=1 to see at exit what was taken over."""


def _prepend(variable: str, entry: str) -> None:
    os.environ[variable] = ":".join(filter(None, (entry, os.environ.get(variable))))


def _main(command: list[str]) -> int:
    if command[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        print(_USAGE, file=sys.stderr)
        return 2
    try:
        path = library()
        if ":" in str(path):
            raise Error(f"the loader cannot take a path with a colon: {path}")
        if " " in str(path):
            # A space would end the entry in LD_PRELOAD.
            _prepend("LD_LIBRARY_PATH", str(path.parent))
            _prepend("LD_PRELOAD", path.name)
        else:
            _prepend("LD_PRELOAD", str(path))
        # Python ignores these, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    except (Error, OSError) as error:
        print(f"cuda_pinned.run: cannot run {command[0]!r}: {error}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
