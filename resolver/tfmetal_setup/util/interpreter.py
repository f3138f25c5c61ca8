"""Ask a Python about itself."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from tfmetal_setup.errors import UsageError
from tfmetal_setup.util import process, schema

_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)  # a json.py in the current folder must not run
import json, platform, site

sites = site.getsitepackages()
if site.ENABLE_USER_SITE:
    sites.insert(0, site.getusersitepackages())
print(json.dumps({
    "executable": getattr(sys, "_base_executable", sys.executable),
    "version": "%d.%d.%d" % sys.version_info[:3],
    "processor": platform.machine(),
    "implementation": platform.python_implementation(),
    "prefix": sys.prefix,
    "sites": sites,
}))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: Path  # outside any virtual environment
    version: Version
    processor: str
    implementation: str
    prefix: Path
    sites: tuple[Path, ...]


def probe(python: Path) -> Interpreter:
    try:
        output = process.run([python, "-E", "-B", "-c", _PROBE], timeout=30).stdout
        answer = output.splitlines()[-1]  # a sitecustomize may have printed before it
        return schema.load(Interpreter, json.loads(answer))
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        hint = "Give the path of a Python 3 that runs."
        raise UsageError("bad-python", f"{python} is not a working Python.", hint) from None
