"""An environment's Jupyter kernel."""

import hashlib
import json
import re
from pathlib import Path

from tfmetal_setup.errors import InstallError
from tfmetal_setup.util import files, process, schema

_PRINT_FOLDERS = r"from jupyter_core.paths import jupyter_path; print(*jupyter_path('kernels'), sep='\n')"
_OUR_LABEL = re.compile(r"TensorFlow \d+\.\d+ \(.*\)")


def register(root: Path, stack: str, *, only_if_registered: bool = False) -> str | None:
    """Returns the kernel's name. One that is there only gets a new label, unless the user chose its label."""
    label = f"TensorFlow {stack} ({root.name})"
    folders = _run(root, "-c", _PRINT_FOLDERS).splitlines()
    kernels = [file for folder in folders for file in sorted(Path(folder).glob("*/kernel.json"))]
    for file in kernels:
        spec = schema.read_record(file, dict)
        is_built_in = file.is_relative_to(root)  # ipykernel's own, which no other Jupyter sees
        if not is_built_in and spec.get("argv", [])[:1] == [str(root / "bin" / "python")]:
            if _OUR_LABEL.fullmatch(spec.get("display_name", "")):
                files.write(file, json.dumps(spec | {"display_name": label}, indent=1))
            return file.parent.name
    if only_if_registered:
        return None

    name = re.sub(r"[^a-z0-9_-]+", "-", root.name.lower()).strip("-") or "tensorflow"
    if any(file.parent.name.lower() == name for file in kernels):  # another environment's kernel stays
        name += "-" + hashlib.sha256(bytes(root)).hexdigest()[:6]
    _run(root, "-m", "ipykernel.kernelspec", "--user", f"--name={name}", f"--display-name={label}")
    return name


def _run(root: Path, *arguments: str) -> str:
    done = process.run([root / "bin" / "python", "-I", *arguments])
    if done.returncode:
        message = f"The environment is ready, but Jupyter did not take its kernel:\n{done.stderr[-500:]}"
        hint = "Check that Jupyter's data folder is writable, then run this again."
        raise InstallError("kernel-failed", message, hint)
    return done.stdout
