"""Runs a benchmark script in a process of its own, perhaps in a peer's environment."""

import contextlib
import json
import os
import pathlib
import resource
import signal
import subprocess
import sys
import tempfile
from typing import Any

HERE = pathlib.Path(__file__).parent
FEDCORE = sys.executable
TFF = str(HERE.parent / ".venv-tff/bin/python")
PEERS = str(HERE.parent / ".venv-peers/bin/python")


def last_json(*command: object) -> dict[str, Any]:
    """The last JSON line that the command prints, and its peak memory as `peak_mib`.

    TFF leaves a worker behind that would hold a pipe open, so the output goes to a file and the
    command's whole process group is ended.
    """
    with tempfile.TemporaryFile("w+") as log:
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
        try:
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        lines = log.read().splitlines()
    if process.returncode:
        raise SystemExit("\n".join([f"{' '.join(words)} failed:", *lines[-30:]]))
    printed = json.loads([line for line in lines if line.startswith('{"')][-1])
    return {**printed, "peak_mib": usage.ru_maxrss / 1024}


def resident_mib() -> float:
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 2**20
