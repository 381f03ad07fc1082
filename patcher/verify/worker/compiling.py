"""The first check, with or without a GPU: the patch compiles wherever the original does."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from patcher.verify.jobs import Buffer, Call, Trial
from patcher.verify.worker import machine_code
from patcher.verify.worker.stages import COMPILE_SECONDS, Progress, Rejected, summary

Compiler = Callable[[Any, Call, Mapping[str, Buffer]], Any]


def compile_both(
    compiler: Compiler, original: Any, patched: Any, trial: Trial, progress: Progress, where: str = ""
) -> bool:
    """False if the original does not compile for this trial, which then shows nothing."""
    progress.stage(f"compiling the original{where}", COMPILE_SECONDS)
    try:
        compiler(original, trial.original, trial.buffers)
    except Exception as error:
        reason = f"the original does not compile{where} with made-up arguments: {summary(error)}"
        progress.note(reason=progress.result.evidence.reason or reason)
        return False
    progress.stage(f"compiling the patch{where}", 4 * COMPILE_SECONDS, blames_patch=True)
    try:
        for call in trial.patched_calls:
            compiler(patched, call, trial.buffers)
    except Exception as error:
        raise Rejected(f"it does not compile{where}: {summary(error)}") from None
    return True


def versions(compiler: Compiler, original: Any, patched: Any, trial: Trial) -> tuple[Any, Any]:
    """Of a trial that has compiled, and so from Triton's cache."""
    return compiler(original, trial.original, trial.buffers), compiler(patched, trial.patched, trial.buffers)


def keeps_code(compiler: Compiler, original: Any, patched: Any, trials: Iterable[Trial]) -> bool:
    """Whether each of these small launches runs the machine code that it ran before."""
    return all(
        trial.is_as_before and machine_code.is_same(*versions(compiler, original, patched, trial)) for trial in trials
    )
