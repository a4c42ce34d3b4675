"""Runs jobs of several processes over loopback, and sees that none outlives its test."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

HOST = "127.0.0.1"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "OMP_NUM_THREADS": "1",  # so that runs round alike
    "LIGHTKILN_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # a GPU would compile for a minute
}
_MOST_SECONDS = 600  # it ends a job that waits forever


def alone(*arguments, **environment):
    """Python with these arguments, as a finished process."""
    with _started(arguments, environment) as finish:
        return finish()


def torchrun(*arguments, **environment):
    """Two ranks."""
    place = "--rdzv-backend=c10d", f"--rdzv-endpoint={HOST}:0", f"--local-addr={HOST}"
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", *place
    return alone(*launcher, *arguments, **environment)


def by_hand(size, *arguments, **environment):
    """Ranks with no launcher, so that nothing ends the rest if one dies."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    environment |= {"MASTER_ADDR": HOST, "MASTER_PORT": port, "WORLD_SIZE": size}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(_started(arguments, environment | {"RANK": at, "LOCAL_RANK": at}))
            for at in range(size)
        ]
        return [finish() for finish in ranks]


def ends(pid):
    """Whether a process that is not our child does so, before we must end it."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
        except (FileNotFoundError, ProcessLookupError):
            return True
        if state == "Z":  # a container may have nothing that reaps orphans
            return True
        time.sleep(0.05)
    os.kill(pid, signal.SIGKILL)
    return False


@contextmanager
def _started(arguments, environment):
    environment = {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | _ENVIRONMENT | environment,
            stdout=out,
            stderr=err,
        )

        def finish():
            status = process.wait(_MOST_SECONDS)
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(arguments, status, out.read(), err.read())

        try:
            yield finish
        finally:
            process.terminate()  # torchrun passes it on, and kills its ranks after 30 s
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            process.wait()
