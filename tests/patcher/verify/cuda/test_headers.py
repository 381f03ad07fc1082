"""Headers that the compiler misses."""

import shutil
import subprocess
import sys

import pytest

from patcher.verify.cuda.stand_ins import library_of, names_of
from tests.codemods.cuda.snippets import row_kernel

HOST = """
#include <cudnn.h>
#include "sizes.h"
inline bool opened(cudnnHandle_t* handle) { return cudnnCreate(handle) == CUDNN_STATUS_SUCCESS; }
"""


def test_only_host_libraries_have_stand_ins():
    assert list(map(library_of, ["cublas_v2.h", "curand_kernel.h", "config.h"])) == ["cublas", None, None]


def test_a_project_s_own_names_are_not_declared():
    text = "CUBLAS_CHECK(cublasCreate(&cublas_handle)); cublasStatus_t s = CUBLAS_STATUS_SUCCESS;"
    assert names_of("cublas", text) == {"cublasCreate(", "cublasStatus_t", "CUBLAS_STATUS_SUCCESS"}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_host_library_and_a_folder_above_do_not_hold_back_a_patch(tmp_path):
    files = {"include/sizes.h": "", "src/gpu/rows.cu": row_kernel("x[blockIdx.x * hidden_size] = 1;", HOST)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    options = ["--require", "compiled"]
    result = subprocess.run(
        [sys.executable, "-m", "patcher", "apply", *options], cwd=tmp_path / "src/gpu", capture_output=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "(int64_t)blockIdx.x" in (tmp_path / "src/gpu/rows.cu").read_text()
