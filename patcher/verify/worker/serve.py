"""A worker's main loop."""

import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from patcher.verify.cuda import jobs as cuda_jobs
from patcher.verify.messages import AnyJob, Machine, Result, at_first
from patcher.verify.worker.stages import Progress


def main() -> None:
    connection = Connection(int(sys.argv[2]))
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    machine = _probe()
    connection.send(machine)
    while True:
        job = connection.recv()
        connection.send(_outcome(job, machine, Progress(connection.send, at_first(job))))


def _outcome(job: AnyJob, machine: Machine, progress: Progress) -> Result:
    if isinstance(job, cuda_jobs.Job):
        if not machine.arch:
            progress.note(reason=(machine.toolchain and machine.lack) or "torch finds no NVIDIA GPU")
            return progress.result
        from patcher.verify.worker.cuda import checks

        return progress.outcome(checks.check, job, machine)
    if machine.gpu:
        from patcher.verify.worker.on_gpu import check
    else:
        from patcher.verify.worker.ahead_of_time import check
    return progress.outcome(check, job, machine)


def _end_with(parent: int) -> None:
    """A parent that is killed outright cannot stop its workers."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _probe() -> Machine:
    try:
        import triton

        toolchain, lack = f"triton {triton.__version__}", None
    except ImportError as error:
        toolchain, lack = None, f"triton cannot be imported ({error}); install kpatch's `gpu` extra"
    try:
        import torch
    except ImportError:
        return Machine(toolchain, lack=lack or "torch is not installed")
    toolchain = toolchain and f"{toolchain}, torch {torch.__version__}"
    if not torch.cuda.is_available():
        return Machine(toolchain, lack=lack or "there is no GPU")
    arch = None if torch.version.hip else "sm_{}{}".format(*torch.cuda.get_device_capability())
    return Machine(toolchain, torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0], lack, arch)
