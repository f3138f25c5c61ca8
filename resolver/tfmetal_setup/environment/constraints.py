"""Keep plain pip and `uv pip` from moving what TensorFlow depends on, in this environment alone."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from tfmetal_setup.environment import Environment, ownership
from tfmetal_setup.environment.ownership import CONSTRAINTS, PIP_CONFIG, UV_SHIM
from tfmetal_setup.matrix import Matrix, Situation, bounds
from tfmetal_setup.util import files

_HEADING = "# Written by tfmetal-setup. `name<0` keeps a package out. Empty this file to lift the holds.\n"

# The shim goes on the path only where there is a uv, because other tools take a `uv` there for a real one.
# The scripts' own `deactivate` puts the path back.
_COMMENT = b"# Added by tfmetal-setup: `uv pip install` keeps to this environment's constraints.\n"
_ACTIVATION = {
    "bin/activate": b"""\
if command -v uv >/dev/null 2>&1; then
    PATH="$VIRTUAL_ENV/bin/tfmetal-shims:$PATH"
fi
""",
    "bin/activate.fish": b"""\
if command -sq uv
    set -gx PATH "$VIRTUAL_ENV/bin/tfmetal-shims" $PATH
end
""",
}

# Release 0.1.0 exported UV_CONSTRAINT, which reached into other projects, and undid that in `deactivate`.
_OLD_LINES = re.compile(
    rb"""
      ^\ {4}if\ .*_OLD_UV_CONSTRAINT.*\n (?:\ {8}.*UV_CONSTRAINT.*\n){3} \ {4}(?:fi|end)\n
    | ^\n?(?:set\ -g\ )?_OLD_UV_CONSTRAINT.*\n
    | ^(?:export|set\ -gx)\ UV_CONSTRAINT.*/tfmetal-constraints\.txt'?\)?\n
    | ^\#\ tfmetal-setup:\ [0-9a-f]{16}\n
    """,
    re.MULTILINE | re.VERBOSE,
)


def are_missing(root: Path) -> bool:
    return not ((root / CONSTRAINTS).exists() and (root / UV_SHIM).exists())


def install(env: Environment, matrix: Matrix, at: Situation, locked: Mapping[str, str]) -> None:
    """Write the constraints, and point pip and uv at them."""
    root = env.root
    address = (root / CONSTRAINTS).as_uri()  # both split a plain path at its spaces
    shim = (files.DATA / "uv-shim.sh").read_text(encoding="utf-8")
    texts = {UV_SHIM: shim.replace("@CONSTRAINTS@", shlex.quote(address))}
    is_lifted = (root / CONSTRAINTS).is_file() and not files.read(root / CONSTRAINTS).strip()
    if not is_lifted:
        texts[CONSTRAINTS] = _HEADING + "".join(f"{line}\n" for line in _holds(env, matrix, at, locked))
    if not (root / PIP_CONFIG).exists():
        texts[PIP_CONFIG] = f"# Written by tfmetal-setup.\n[install]\nconstraint = {address}\n"
    ownership.write(root, {path: text.encode() for path, text in texts.items()})
    (root / UV_SHIM).chmod(0o755)

    for script, addition in _ACTIVATION.items():
        content = _OLD_LINES.sub(b"", files.read(root / script))
        if not content or _COMMENT in content:
            continue
        content += b"\n" + _COMMENT + addition
        if ownership.is_replaceable(root, script, ownership.written(root)):
            ownership.write(root, {script: content})
        else:
            files.write(root / script, content)  # it may hold the user's edits, so it stays off the record


def _holds(env: Environment, matrix: Matrix, at: Situation, locked: Mapping[str, str]) -> list[str]:
    holds = bounds.constraints(matrix, at, locked)
    for name, installed in env.distributions().items():
        if name in matrix.distributions:  # pip forgets the bounds of a package that it is not installing
            needs = installed.needs(at.machine.markers(at.python))
            holds += [f"{need.name}{need.specifier}" for need in needs if need.specifier]
    # A plain installer would lay a second TensorFlow over the first.
    return holds + [f"{name}<0" for name in matrix.distributions if name not in locked]
