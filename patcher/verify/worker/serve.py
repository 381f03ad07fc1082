"""A worker's main loop."""

import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from patcher.verify.messages import Machine
from patcher.verify.worker.stages import Progress


def main() -> None:
    connection = Connection(int(sys.argv[2]))
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    machine = _probe()
    connection.send(machine)
    while True:
        job, progress = connection.recv(), Progress(connection.send)
        if machine.gpu:
            from patcher.verify.worker.on_gpu import check
        else:
            from patcher.verify.worker.ahead_of_time import check
        connection.send(progress.outcome(check, job, machine))


def _end_with(parent: int) -> None:
    """A parent that is killed outright cannot stop its workers."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _probe() -> Machine:
    try:
        import triton
    except ImportError as error:
        return Machine(None, lack=f"triton cannot be imported ({error}); install kpatch's `gpu` extra")
    try:
        import torch
    except ImportError:
        return Machine(f"triton {triton.__version__}", lack="torch is not installed")
    toolchain = f"triton {triton.__version__}, torch {torch.__version__}"
    if not torch.cuda.is_available():
        return Machine(toolchain, lack="there is no GPU")
    return Machine(toolchain, torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0])
