"""Runs the program on a terminal."""

import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import termios


def on_terminal(*arguments, columns=80, **settings):
    """The lines that it prints, without colour unless NO_COLOR is given as ""."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    environment = os.environ | {"NO_COLOR": "1", "TERM": "xterm"} | settings
    shown = b""
    with subprocess.Popen(["tensorhaul", *map(str, arguments)], stdout=theirs, env=environment):
        os.close(theirs)
        # The end of a terminal's output is an error.
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    return shown.decode().splitlines()
