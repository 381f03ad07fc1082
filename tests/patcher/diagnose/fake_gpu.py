"""A Triton driver with no GPU behind it. Launches take the compiled path, and fail where CUDA's would."""

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


class Compiled:
    function = packed_metadata = None

    def launch_metadata(self, *_):
        return None

    def run(self, x, y, z, *_):
        if max(y, z) > 65_535:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")


triton.runtime.driver.set_active(Driver())
JITFunction._do_compile = lambda *_: Compiled()
