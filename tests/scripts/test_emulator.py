"""Apple's plugin 1.2.0 in the emulator."""

import csv
import io

import pytest
from packaging.version import Version

from emulator import binaries, in_twin
from tfmetal_setup.matrix import kernels

pytestmark = pytest.mark.slow
RELEASE = Version("1.2.0")

# One case for each emulated fault in compat_matrix.toml.
FINDINGS = {
    "_FusedMatMul: BiasAdd+Relu": "product is wrong",
    "RandomUniform: seed, second call": "repeats the case before",
    "RngReadAndSkip": "value is never written; resource is wrong",
    "CudnnRNN: gru, a recurrent bias": "output is wrong; output_h is wrong",
    "CudnnRNNV3: lstm, a masked step": "output is wrong; output_h is wrong; output_c is wrong",
    "CudnnRNNBackprop: lstm, no bias": "input_h_backprop is wrong; input_c_backprop is wrong",
    "FusedBatchNormV3: another epsilon": "y is wrong, but only after the cases before it",
    "FusedBatchNormV3: rank 5": "refused: input must be 4-dimensional[2,2,2,2,7]",
    "Fill: 1e-07": "output is wrong, but only after the cases before it",
    "Mean: no rows": "output is wrong",
    "TruncateDiv: one shape": "z is wrong",
    "Concat: axis 0 of rank 2": "refused: concat_dim tensor should be a scalar integer, but got shape [4,4]",
    "LeakyRelu: alpha=2.0": "activations is wrong",
    "ResourceApplyAdam: a matrix, use_nesterov=True": "var is wrong",
    "ResourceApplyAdagrad: a matrix, update_slots=False": "var is wrong; accum is wrong",
    "StatelessRandomUniformIntV2: a key": "refused: minval must be 0-D, got shape [2]",
}
SOUND_OPS = ("Conv2D", "Depthwise", "MatMul", "StridedSlice", "ResourceApplyKerasMomentum", "_FusedConv2D")
SOUND_CASES = (
    "ResourceApplyAdam: a matrix, use_nesterov=False",
    "FusedBatchNormV3: training",
    "FusedBatchNormGradV3: training",
    "CudnnRNNV3: lstm, whole sequences, batch first",
    "RandomUniform: no seed, second call",
)


@pytest.fixture(autouse=True)
def _emulator():
    if binaries.why_unavailable():
        pytest.skip(binaries.why_unavailable())


def test_the_shipped_table_is_what_the_plugin_registers():
    from emulator import tables  # which needs Unicorn

    def rows(text):
        table = csv.reader(io.StringIO(text))
        return [columns for *columns, releases in table if str(RELEASE) in releases.split()]

    assert len(rows(kernels.TABLE.read_text())) == 560
    assert rows(tables.generate([RELEASE])) == rows(kernels.TABLE.read_text())


def test_the_hunt_finds_the_faults_and_passes_the_sound_kernels(twin):
    outcomes = in_twin.hunt(twin("2.18"), RELEASE)
    assert {name: outcomes[name] for name in FINDINGS} == FINDINGS
    sound = [name for name in outcomes if name.startswith(SOUND_OPS)]
    assert len(sound) > 150
    assert {outcomes[name] for name in (*sound, *SOUND_CASES)} == {"agrees"}
    assert [name for name, outcome in outcomes.items() if outcome.startswith("not emulated")] == []
