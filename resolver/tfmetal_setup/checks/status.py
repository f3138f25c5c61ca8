"""What this machine has proved for an environment. The guard keeps the record, so this asks the guard."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tfmetal_setup.checks.launcher import Ended, launch
from tfmetal_setup.util import schema

_TIMEOUT = 30  # seconds; TensorFlow is not imported


@dataclass(frozen=True)
class Status:
    device: Literal["gpu", "cpu"] = "gpu"  # "cpu" if the guard holds it there
    why: str = ""  # it is held
    fused: tuple[str, ...] = ()  # the fused kernels that programs get

    @property
    def variables(self) -> dict[str, str]:
        """They give a child process these fused kernels, without its proving or recording any."""
        return {"TFMETAL_FUSE_ONLY": ",".join(self.fused)}


def read(python: Path) -> Status:
    """Nothing changes. A Python that does not run has proved nothing."""
    try:
        with launch(python, ["status"]) as child:
            answer = child.receive(_TIMEOUT)
    except (Ended, OSError):
        return Status()
    return schema.load_known(Status, answer)
