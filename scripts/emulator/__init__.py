"""Runs the arm64 code of Apple's plugin on x86-64 Linux. Metal does not run.

A kernel builds an MPSGraph, and the emulator evaluates that with NumPy and TensorFlow's CPU, as Apple's
headers describe each operation. The binaries that it fetches stay in the user's cache folder.

Its limits:

- Intel's binaries do not run, nor any graph pass but that of 1.2.0, nor ResourceApplyCenteredRMSProp
  before 0.8.
- The device, its memory and its streams are the stand-in's. So are AssignVariableOp, ops on TensorFlow 1's
  reference variables and, on 2.19, ops on a variable that is not float32.
- ArgMax and ArgMin pass over a NaN, as the CPU's do; Apple does not say what Metal does.
- The random streams are not Metal's. The momentum kernels use a private API, whose meaning is inferred from
  its names.

The faults that it has shown are in compat_matrix.toml. These differences on 1.2.0 have no cure:

- The LSTM drops its input bias, for which Keras passes zeros.
- In inference, FusedBatchNormV3 writes only `y`. TensorFlow and Keras read the moving statistics in place of
  the rest.
- BiasAdd of rank 2 with channels first builds a graph whose shapes do not fit. TensorFlow refuses that call
  in a graph on any device.
"""

# The one release whose graph pass runs.
GRAPH_PASS_RELEASE = "1.2.0"
