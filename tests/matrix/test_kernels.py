import pytest
from packaging.version import Version

from support import MATRIX
from tfmetal_setup.matrix import kernels


@pytest.mark.parametrize(
    ("plugin", "op", "dtype", "expected"),
    [
        ("1.2.0", "MatMul", None, True),
        ("1.2.0", "MatMul", "float32", True),
        ("1.2.0", "MatMul", "half", True),
        ("1.2.0", "MatMul", "float64", False),
        ("1.2.0", "Sum", "int32", False),  # only its axes are int32
        ("1.2.0", "LogicalAnd", "bool", True),
        ("1.2.0", "Conv3D", None, False),
        ("0.8.0", "MatMul", "bfloat16", False),
        ("0.5.0", "RngReadAndSkip", None, False),
        ("0.5.1", "RngReadAndSkip", None, True),
        ("9.0", "MatMul", None, False),
    ],
)
def test_has_kernel(plugin, op, dtype, expected):
    assert kernels.has_kernel(plugin, op, dtype) is expected


def test_some_kernels_need_a_newer_macos():
    oldest = {row["op"]: row["macos"] for row in kernels.registered("1.2.0")}
    assert Version(oldest["StatelessRandomUniformV2"]) == Version("13")
    assert not oldest["CudnnRNNV3"]


def test_every_plugin_of_the_matrix_has_a_table():
    used = {build.plugin_version for stack in MATRIX.stacks for build in stack.builds.values()}
    assert used - {None} <= set(kernels.releases())
