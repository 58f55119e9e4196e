"""`python -m tensorhaul` runs the native program. Under torchrun, the ranks share a conversion.

Each rank then starts the program, and relays its few words to the others; see cli/team.cc.
"""

from __future__ import annotations

import datetime
import os
import shutil
import socket
import subprocess
import sys
import sysconfig

_EXIT_ERROR = 2
# A rank that has finished waits for the slowest, however long that writes.
_PATIENCE = datetime.timedelta(days=7)


def _program() -> str:
    schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
    beside = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bin")
    folders = [beside, *(sysconfig.get_path("scripts", scheme) for scheme in schemes)]
    found = shutil.which("tensorhaul", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if found is None:
        print("tensorhaul: error: the tensorhaul program is not on PATH", file=sys.stderr)
        sys.exit(_EXIT_ERROR)
    return found


def _relay(channel: socket.socket, size: int) -> None:
    """Returns once the program has ended, or another rank's has."""
    import torch.distributed as dist

    while True:
        word = b""
        while not word.endswith(b"\0"):
            if not (received := channel.recv(4096)):
                return
            word += received
        words = [b""] * size
        try:
            dist.all_gather_object(words, word)
            channel.sendall(b"".join(words))
        except (RuntimeError, OSError):
            return


def _convert_together(command: list[str]) -> int:
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=_PATIENCE)
    ours, theirs = socket.socketpair()
    team = f"{dist.get_rank()} {dist.get_world_size()} {theirs.fileno()}"
    with theirs:
        program = subprocess.Popen(
            command, env=os.environ | {"TENSORHAUL_TEAM": team}, pass_fds=[theirs.fileno()]
        )
    with ours:
        _relay(ours, dist.get_world_size())
    status = program.wait()
    dist.destroy_process_group()
    return 0 if status == 0 else _EXIT_ERROR


def main(arguments: list[str]) -> int:
    command = [_program(), *arguments]
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        if arguments[:1] == ["convert"]:
            return _convert_together(command)
        if os.environ["RANK"] != "0":
            return 0
    os.execv(command[0], command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
