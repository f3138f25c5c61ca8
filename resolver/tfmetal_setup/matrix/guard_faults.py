"""The matrix's faults as the guard reads them, in its faults.json."""

import json
from dataclasses import replace
from typing import Any

from packaging.utils import canonicalize_name

from tfmetal_setup.matrix import Matrix, When, kernels
from tfmetal_setup.matrix.cures import CORE_OPS

# These releases of TensorFlow fail to import with any release of the plugin that has a kernel table.
_LOADS_NO_KNOWN_PLUGIN = ">=2.20"


def render(matrix: Matrix, cures: dict[str, dict[str, Any]]) -> bytes:
    """`cures` has the module and the checks of each cure."""
    releases = set(kernels.releases())
    for stack in matrix.stacks:
        releases.update(build.plugin_version for build in stack.builds.values() if build.plugin_version)
    faults = []
    for fault in matrix.faults:
        if fault.cures and fault.when.gpu is not False:  # the guard acts only where there is a GPU
            faults.append({"id": fault.id, "when": _conditions(fault.when), "cures": fault.cures})
    content = {
        "plugins": [str(release) for release in sorted(releases)],
        "bridge": _bridge(matrix),
        "faults": faults,
        "cures": cures,
        "core_ops": CORE_OPS,
    }
    return json.dumps(content, indent=2, default=str).encode() + b"\n"


def _bridge(matrix: Matrix) -> dict[str, object]:
    """The releases of TensorFlow that need the bridge, and the plugin that it loads into each."""
    plugins = {}
    for stack in matrix.stacks:
        for build in stack.builds.values():
            if build.bridge:
                plugins[stack.id] = str(build.bridge.plugin_version)
    return {"needed": _LOADS_NO_KNOWN_PLUGIN, "plugins": plugins}


def _conditions(when: When) -> dict[str, object]:
    """Those that are given, spelled as the guard compares them."""
    package = when.package and canonicalize_name(when.package)
    given = vars(replace(when, gpu=None, chip=when.chip.lower(), package=package))
    return {key: value for key, value in given.items() if value != getattr(When(), key)}
