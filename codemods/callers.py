"""Who is affected by a kernel's fault, in either language."""

from codemods.patches import KernelId
from codemods.project import Project, is_cpp
from codemods.triton import callers as triton


class Callers:
    def __init__(self, project: Project) -> None:
        self._project, self._triton = project, triton.Callers(project)

    def of(self, kernel: KernelId) -> list[str]:
        """The public functions of Python that lead to it, or the C++ functions that launch it."""
        if not is_cpp(kernel.path):
            return self._triton.of(kernel)
        native = self._project.cuda.named(kernel)
        return list(dict.fromkeys(launch.call.caller.name for launch in (native.launches if native else ())))
