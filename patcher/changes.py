"""Whether a kernel has changed between two versions of a project. Comments and layout do not count."""

import ast

from codemods.cuda import analysis as cuda
from codemods.patches import KernelId
from codemods.project import Project, is_cpp
from codemods.triton.analysis import Kernel, kernel_named
from patcher.verify.lift import lift


def has_changed(kernel: KernelId, then: Project, now: Project) -> bool:
    """A new kernel has changed."""
    if kernel.path not in then.files:
        return True
    if is_cpp(kernel.path):
        before, after = then.cuda.named(kernel), now.cuda.named(kernel)
        return not (before and after) or _native_code(before) != _native_code(after)
    old, new = kernel_named(then, kernel), kernel_named(now, kernel)
    return not (old and new) or _code(then, old) != _code(now, new)


def host_code(kernel: Kernel) -> list[str]:
    sites = dict.fromkeys(launch.site for launch in kernel.launches if launch.site)
    launchers = (site.scope if isinstance(site.scope, ast.FunctionDef) else site.call for site in sites)
    return [ast.dump(node) for node in (*kernel.function.wrappers, *launchers)]


def _code(project: Project, kernel: Kernel) -> tuple[object, ...]:
    """All that decides what a kernel does: its helpers, constants and launches too."""
    return lift(project, kernel.function).modules, set(host_code(kernel))


def _native_code(kernel: cuda.Kernel) -> set[str]:
    functions = (*kernel.views[0].trace.functions, *(launch.trace.function for launch in kernel.launches))
    return {function.syntax.compact for function in functions}
