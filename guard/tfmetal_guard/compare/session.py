"""One comparison from start to end: trace the steps, judge each on both devices, then time them.

A step's graph runs on copies of the variables. The GPU side has the guard's cures and fused kernels, and the
CPU side is stock Keras. For a second derivative, as in a gradient penalty, the CPU gets the fused kernels
too, because stock normalisation drops a term there.

Random ops draw the same numbers on both sides, so dropout has one mask. Weights that are all zero get small
values, because zero biases hide some faults. If an update moves no weight, as in a warm-up, a later one is
compared.
"""

from __future__ import annotations

import contextlib
import random
import warnings
from typing import Any, Callable, Iterator, NoReturn

import numpy as np
import tensorflow as tf

from .. import record
from . import graphs, tracing
from .errors import ModelError, gist
from .graphs import CPU, GPU
from .idling import skip_idle_steps
from .judging import Judge, Verdict
from .result import Result, percent
from .running import Program
from .steps import Step, Tracer, Update, strategy_of
from .variables import Snapshot, handle_of

Run = Callable[[Any], Any]

# Ops that carry no arithmetic, and so say nothing of where a model runs.
_PLUMBING = ("Const", "Identity", "NoOp", "Assert", "ReadVariableOp")
_TAKES_DATA = ("IteratorGetNext", "MultiDeviceIteratorGetNext", "ReduceDataset", "QueueDequeue")


class _GpuError(Exception):
    """The GPU cannot run a step that the CPU can."""


class _NoAnswerError(Exception):
    """The comparison cannot go on, for the reason given."""


class Session:
    """`model` is a Keras model or layer, or anything else with a name if the steps are plain functions.

    `announce` hears of each stage. With `builds_optimizer`, the user's optimizer gets its variables, as the
    step that is about to run would give it them. Otherwise a copy does.
    """

    def __init__(
        self,
        model: Any,
        batch: Any,
        *,
        is_keras_step: bool = False,
        builds_optimizer: bool = False,
        announce: Callable[[str], None] = lambda stage: None,
    ) -> None:
        self._model = model
        # Keras 3 passes a missing input as an empty Optional.
        self._batch = tf.nest.map_structure(_none_if_optional, batch)
        self._announce = announce
        self._builds_optimizer = builds_optimizer
        self._snapshot = Snapshot()
        self._tracer = Tracer(model, self._snapshot)
        self._library = graphs.Library()
        self._has_gpu = bool(tf.config.list_logical_devices("GPU"))
        # What was given to `compile` counts for Keras's steps, and not for a loop of the user's own.
        compiled_eagerly = is_keras_step and getattr(model, "run_eagerly", False)
        self._is_eager = compiled_eagerly or tf.config.functions_run_eagerly()
        self._uses_xla = is_keras_step and getattr(model, "_jit_compile", None) is True and not self._is_eager
        self._result = Result(model.name, has_gpu=bool(tf.config.list_physical_devices("GPU")))
        self._verdicts: list[Verdict] = []
        self._compared: list[str] = []
        self._timed: dict[str, list[Program]] = {CPU: [], GPU: []}
        self._placed: dict[str, list[Any]] = {CPU: [], GPU: []}

    def compare(self, predict: Run | None, train: Run | None, *, must_train: bool) -> Result:
        """Without `must_train`, a model that cannot be trained is compared on its outputs alone."""
        result = self._result
        with contextlib.closing(self._library), _apart_from_the_program():
            try:
                self._compare_steps(predict, train, must_train)
                self._conclude()
                self._time()
            except _GpuError as error:
                result.agrees = False
                result.gpu_error = f"{type(error.__cause__).__name__}: {error.__cause__}"
                result.reason = f"The model runs on the CPU but fails on the GPU: {gist(error.__cause__)}"
                result.cpu_ms = self._milliseconds(CPU)
            except _NoAnswerError as error:
                result.reason = str(error)
        return result

    def _time(self) -> None:
        self._announce("timing a step")
        self._result.cpu_ms = self._milliseconds(CPU)
        try:
            self._result.gpu_ms = self._milliseconds(GPU)
        except tf.errors.OpError as error:  # only now do random ops run on the GPU
            raise _GpuError from error

    def _milliseconds(self, side: str) -> float | None:
        return sum(program.milliseconds() for program in self._timed[side]) or None

    def _compare_steps(self, predict: Run | None, train: Run | None, must_train: bool) -> None:
        if strategy_of(self._model).num_replicas_in_sync > 1:
            raise _NoAnswerError(
                "The model is spread over several devices. Make it outside the strategy's scope."
            )
        if _is_empty(self._batch):
            raise _NoAnswerError("The batch is empty, so there is nothing to compute.")
        self._announce(f"tracing {self._model.name}")
        training = self._trace(train, is_needed=must_train) if train else None
        # A model with its own train_step, such as a GAN, may have no way to predict.
        prediction = self._trace(predict, is_needed=training is None) if predict else None

        if not training:
            assert prediction
            self._result.step = "prediction"
            self._name_models(prediction[GPU])
            self._judge(self._programs(prediction), "outputs", is_main=True)
            return
        if prediction and self._has_gpu:
            with contextlib.suppress(ModelError):  # a batch for training need not suit predict_step
                self._judge(self._programs(prediction), "outputs", is_main=False)

        self._name_models(training[GPU])
        what = "gradients" if training[CPU].updates else "outputs"
        cpu = self._judge(self._programs(training), what, is_main=True)
        for update in training[CPU].updates:
            try:
                self._judge_update(update, [cpu.last_outputs[position] for position in update.positions])
            except ModelError:  # a loaded model may evaluate well with an optimizer that cannot be used
                if must_train:
                    raise

    def _name_models(self, step: Step) -> None:
        """A function's result goes by the models that it calls."""
        calls = [call for call in step.record.calls if call.is_outermost]
        models = [call.layer.name for call in calls if hasattr(call.layer, "fit")]
        if models and not hasattr(self._model, "fit"):
            self._result.name = ", ".join(dict.fromkeys(models))

    def _judge_update(self, update: Update, gradients: list[Any]) -> None:
        optimizer = update.optimizer
        if optimizer is not None and not (self._builds_optimizer or _is_built(optimizer)):
            optimizer = _copy(optimizer)
        if optimizer is None:
            return
        self._announce("tracing the optimizer")
        try:
            _build(optimizer, update.variables, self._model)
            steps = self._for_each_device(lambda: self._tracer.trace_update(update, optimizer, gradients))
        except Exception as error:
            raise ModelError from error
        programs = self._programs(steps)
        cells = (self._snapshot.cell(handle_of(variable)) for variable in update.variables)
        with contextlib.suppress(tf.errors.OpError):  # `_judge` meets it too, and says whose fault it is
            skip_idle_steps(programs[CPU], list(filter(None, cells)), optimizer)
        self._judge(programs, "an optimizer step", is_main=False, is_timed=True)

    def _trace(self, run: Run, *, is_needed: bool) -> dict[str, Step] | None:
        try:
            return self._for_each_device(lambda: self._tracer.trace_model(run, self._batch))
        except Exception as error:
            if not is_needed:
                return None
            if self._is_eager:
                reason = f"The model runs only eagerly, and the comparison needs a graph: {gist(error)}"
                raise _NoAnswerError(reason) from error
            raise ModelError from error

    def _for_each_device(self, trace: Callable[[], Step]) -> dict[str, Step]:
        step = trace()
        for node in graphs.all_nodes(step.graph.node_def):
            if node.op.startswith(_TAKES_DATA):
                raise ValueError(f"It reads its own data (op {node.op}). Pass it one batch at a time.")
        self._snapshot.prefer_gpu(self._tracer.weights())
        if not (self._has_gpu and tracing.differs_on_cpu(step.graph, step.record)):
            return {CPU: step, GPU: step}
        with tracing.as_without_gpu():
            return {CPU: trace(), GPU: step}

    def _programs(self, steps: dict[str, Step]) -> dict[str, Program]:
        return {
            side: Program(step, side, self._snapshot, self._library, optimise=not self._is_eager)
            for side, step in steps.items()
        }

    def _judge(
        self, programs: dict[str, Program], what: str, *, is_main: bool, is_timed: bool = False
    ) -> Program:
        """Compare one step, and return its CPU side, with the outputs of a plain run."""
        cpu, gpu = programs[CPU], programs[GPU]
        self._announce(f"computing {what} on the CPU")
        try:
            right = cpu.run()
        except tf.errors.OpError as error:
            self._explain_cpu_failure(gpu, error)
        outputs = cpu.last_outputs
        if is_main or is_timed:
            self._timed[CPU].append(cpu)
        if not self._has_gpu:
            return cpu

        self._announce(f"computing {what} on the GPU")
        try:
            self._try_xla()
            got, placed = gpu.run_and_place()
        except tf.errors.OpError as error:
            raise _GpuError from error
        for side, nodes in placed.items():
            self._placed[side] += nodes
        if is_main or is_timed:
            self._timed[GPU].append(gpu)

        if not any(verdict.difference for verdict in self._verdicts):
            self._announce(f"comparing {what}")
            self._verdicts.append(Judge(cpu, gpu, placed).judge(right, got, always_replay=is_main))
            self._compared.append(what)
        cpu.last_outputs = outputs
        return cpu

    def _explain_cpu_failure(self, gpu: Program, error: Exception) -> NoReturn:
        """The model is at fault, unless the GPU can run it."""
        if self._has_gpu:
            with contextlib.suppress(tf.errors.OpError):
                gpu.run()
                raise _NoAnswerError(f"The model runs on the GPU, but the CPU cannot run it: {gist(error)}")
        raise ModelError from error

    def _try_xla(self) -> None:
        """A model that asks for XLA fails on Metal, unless the guard steps in."""
        if self._uses_xla:
            with tf.device(GPU):
                compiled = tf.function(lambda x: x + x, jit_compile=True, autograph=False)
                compiled.get_concrete_function(tf.TensorSpec([2]))(tf.ones(2))

    def _conclude(self) -> None:
        result = self._result
        if not self._has_gpu:
            cause = (
                "This program hides the GPU" if result.has_gpu else "TensorFlow sees no GPU in this program"
            )
            result.reason = f"{cause}, so the model runs on the CPU."
            if record.holds_on_cpu():
                result.reason = (
                    "The GPU failed its checks, so the guard holds this environment on the CPU. "
                    f"To compare on it all the same, set {record.FORCE_GPU}=1."
                )
            return

        # Random ops ran on the CPU, and in another form, only for the comparison. The user's own count.
        on_cpu = [node for node in self._placed[CPU] if not graphs.is_random(node.op)]
        for program in self._timed[GPU]:
            on_cpu += [node for node in program.own_graph.node_def if graphs.is_random(node.op)]
        result.ops_without_kernel = sorted(
            {node.op for node in on_cpu if _computes(node) and _lacks_kernel(node)}
        )
        differences = [verdict.difference for verdict in self._verdicts if verdict.difference]
        doubts = [verdict.doubt for verdict in self._verdicts if verdict.doubt]
        if differences:
            result.agrees = False
            result.first_difference = differences[0]
            result.reason = str(differences[0])
        elif doubts:
            result.reason = doubts[0]
        elif not any(map(_computes, self._placed[GPU])):
            result.reason = "TensorFlow ran none of this model's ops on the GPU."
            self._timed[GPU] = []
        else:
            result.agrees = True
            result.reason = self._agreement()

    def _agreement(self) -> str:
        *others, last = dict.fromkeys(self._compared)
        compared = f"{', '.join(others)} and {last}" if others else last
        worst = max(verdict.worst for verdict in self._verdicts)
        if worst <= 1e-5:
            size = "They match to five digits"
        elif any(verdict.is_beyond_tolerance for verdict in self._verdicts):
            size = "They differ by no more than this model magnifies the CPU's own rounding"
        else:
            size = f"The largest difference is {percent(worst)}"
        count = sum(verdict.checked_ops for verdict in self._verdicts)
        return f"Compared {compared}. {size}, and each of {count:,} ops is right when run alone."


@contextlib.contextmanager
def _apart_from_the_program() -> Iterator[None]:
    """The program's device scope does not reach in, and its random state stays as it is."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with tf.device(None), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Keras would repeat its warnings at every trace
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _none_if_optional(value: Any) -> Any:
    return None if isinstance(value, tf.experimental.Optional) else value


def _is_empty(batch: Any) -> bool:
    tensors = [each for each in tf.nest.flatten(batch, expand_composites=True) if tf.is_tensor(each)]
    return bool(tensors) and all(tensor.shape.num_elements() == 0 for tensor in tensors)


def _build(optimizer: Any, variables: list[Any], model: Any) -> None:
    """Make the optimizer's variables now. If the trace made them, TensorFlow would trace it twice."""
    with strategy_of(model).scope():
        if hasattr(optimizer, "_create_all_weights"):  # the legacy optimizers of Keras 2
            optimizer._create_all_weights(variables)
        elif hasattr(optimizer, "build") and not _is_built(optimizer):
            optimizer.build(variables)


def _copy(optimizer: Any) -> Any:
    """Tracing would build the user's optimizer, and tie it to today's trainable weights."""
    try:
        return type(optimizer).from_config(optimizer.get_config())
    except (NotImplementedError, TypeError, ValueError):  # as with a schedule that has no get_config
        return None


def _is_built(optimizer: Any) -> bool:
    if hasattr(optimizer, "_create_all_weights"):
        return bool(optimizer.weights)
    return bool(getattr(optimizer, "built", False) or getattr(optimizer, "_built", False))


def _computes(node: Any) -> bool:
    """Whether the node works on the model's numbers, and not just on shapes, seeds or the graph's wiring."""
    is_internal = node.op.startswith("_") and not node.op.startswith("_Fused")
    return not is_internal and node.op not in _PLUMBING and bool(graphs.float_types(node))


def _lacks_kernel(node: Any) -> bool:
    return not node.op.startswith("_") and not graphs.has_kernel(node, ("GPU", "DEFAULT"))
