"""Words as the user's shell takes them, for the commands that messages suggest."""

import shlex
import subprocess
import sys


def typed(*words: object) -> str:
    """`cmd.exe` knows no single quotes."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([str(word) for word in words])
