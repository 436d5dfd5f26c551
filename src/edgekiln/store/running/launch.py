"""Starts a job: this is the command that Snakemake runs. It hands the job to a worker if there is one.

It imports only the standard library until it knows that there is none.
"""

import json
import os
import signal
import socket
import sys
from typing import Any

ADDRESS = "EDGEKILN_WORKERS"  # The folder of their sockets.
FIRST_STAGE = "0-edgekiln.store.running.execute"


def call_worker(stage: str, function: str, arguments: list[str], terminal: int) -> dict[str, Any] | None:
    """Calls a function of `execute`. None if no worker took the call, and empty if it died."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(f"{os.environ[ADDRESS]}/{stage}")
            socket.send_fds(connection, [b"."], [terminal])
            request = {"function": function, "arguments": arguments, "environment": dict(os.environ)}
            connection.sendall(json.dumps(request).encode() + b"\n")
            replies = connection.makefile()
            if not replies.readline():
                return None
        except (OSError, KeyError):
            return None
        return json.loads(replies.readline() or "{}")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a job without a word; the build says it once.
    arguments, terminal = sys.argv[1:], os.dup(2)
    reply = call_worker(FIRST_STAGE, "run_job", arguments, terminal)
    if reply is None:
        from edgekiln.store.running.execute import run_job

        reply = run_job(arguments[0], arguments[1], terminal)
    if not reply:
        os.write(terminal, b"Error: a job was killed, most likely for lack of memory. Run fewer jobs at once.\n")
    os._exit(reply.get("status", 1))  # Tearing torch down would take a second.


if __name__ == "__main__":
    main()
