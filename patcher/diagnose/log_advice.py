"""What a fault's details suggest, and what to do where the log cannot tell."""

import shlex

from patcher.diagnose.log_groups import Group, Tally
from patcher.diagnose.messages import Fault, Kind
from patcher.report.paths import shown

_WRAP_DISTANCE = 2**30
_REFUSALS = (Kind.LAUNCH, Kind.PERHAPS_LAUNCH)


def remarks(fault: Fault) -> list[str]:
    said = []
    if fault.kind is Kind.INDEX:
        said.append(
            "An index failed its bounds check. That usually comes from a value in the data, which no patch mends."
        )
    if fault.kind is Kind.PERHAPS_LAUNCH:
        said.append("A launch with an oversized grid is refused in these words, but other calls give the same error.")
    if fault.direction == "before" and (fault.distance or 0) >= _WRAP_DISTANCE:
        said.append("An address gigabytes before an allocation fits a wrapped offset, or a wild index in the data.")
    if fault.address is not None and fault.address < 4096 and fault.space in (None, "global"):
        said.append("An address this close to zero suggests a null pointer.")
    if fault.last_launched:
        said.append(f"The last launch logged was {fault.last_launched}; launches queue, so an earlier one may be it.")
    elif not (fault.kernel or fault.file) and fault.kind not in (*_REFUSALS, Kind.HARDWARE):
        said.append("No kernel is named. Such errors come late, so the call that reports one may not be at fault.")
    return said


def next_step(group: Group) -> str:
    fault = group.first
    rerun = "`kpatch diagnose -- COMMAND`"
    if fault.kind is Kind.HARDWARE:
        return "Have the machine checked (`nvidia-smi -q`, `dmesg`): this is the GPU or its driver, not a kernel."
    if fault.kind is Kind.INDEX:
        return f"Check the indices in the failing batch against the size of what they index; {rerun} looks for them."
    if group.leads and fault.kernel:
        patch = f"`kpatch apply --dry-run {shlex.quote(shown(group.leads[0].path))}`"
        shows = f"; {patch} shows the patch" if group.leads[0].fixable else ""
        return f"Run {rerun} to see whether this run reaches the lead{shows}."
    if fault.kind in _REFUSALS:
        return f"Check the launch's grid (y and z stop at 65,535, and none may be 0) and block size, or run {rerun}."
    if fault.kernel or fault.file:
        return f"Run {rerun} for the launch's arguments, and check the indices and sizes that it is given."
    if fault.rocm:
        return (
            "Rerun with AMD_SERIALIZE_KERNEL=3 AMD_LOG_LEVEL=3, which makes the last ShaderName the kernel at fault, "
            "or under rocgdb after `set amdgpu precise-memory on`. If one input always does it, check its values."
        )
    return f"Run {rerun}, or rerun with CUDA_LAUNCH_BLOCKING=1 or under compute-sanitizer, to name the kernel."


def overall_step(tally: Tally) -> str | None:
    shared = tally.shared
    if "gpu" in shared and "kernel" not in shared and {"test", "command"} & tally.differing.keys():
        return (
            f"Run the same tests on another model, and on another {shared['gpu']} machine or driver version, "
            "to tell the model from the machine."
        )
    return None
