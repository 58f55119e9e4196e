"""`python -m tensorhaul` runs the native program. Under torchrun, the ranks share a conversion.

Each rank then starts the program, and relays its few messages to the others; see cli/team.cc.
"""

from __future__ import annotations

import datetime
import os
import socket
import subprocess
import sys

from . import _program

_EXIT_ERROR = 2
# A rank that has finished waits for the slowest, however long that writes.
_PATIENCE = datetime.timedelta(days=7)


def _relay(channel: socket.socket, size: int) -> None:
    """Returns once the program has ended, or another rank's has."""
    import torch.distributed as dist

    while True:
        message = b""
        while not message.endswith(b"\0"):
            if not (received := channel.recv(4096)):
                return
            message += received
        messages = [b""] * size
        try:
            dist.all_gather_object(messages, message)
            channel.sendall(b"".join(messages))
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


def main() -> int:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        if sys.argv[1:2] == ["convert"]:
            return _convert_together([_program.PATH, *sys.argv[1:]])
        if os.environ["RANK"] != "0":
            return 0
    _program.run()


if __name__ == "__main__":
    sys.exit(main())
