"""Test the fused kernels against every Keras release that gets them. Run it before adding one to the list.

python scripts/fused_releases.py                      every release in KERAS_RELEASES
python scripts/fused_releases.py keras==3.15.1 ...    just these
"""

import contextlib
import json
import tempfile
from pathlib import Path

import click
from packaging.version import Version
from uv import find_uv_bin

from audits.common import ROOT, script
from benchmarks.common import STACK, TOOL, gpu_variables, run
from tfmetal_guard.fast import KERAS_RELEASES
from tfmetal_setup.checks import status
from tfmetal_setup.checks.runner import run_checks

PROPERTIES = ROOT / "tests/guard/fast/properties.py"


def every_release() -> list[str]:
    releases = []
    for package, versions in KERAS_RELEASES.items():
        releases += [f"{package}=={version}" for version in versions]
    return releases


def stack_for(keras: Version) -> str:
    if keras.major == 2:  # Keras 2 and tf-keras are numbered after their TensorFlow
        return f"2.{keras.minor}"
    return STACK if keras.minor < 16 else "2.22"  # the matrix caps Keras on older stacks


def failures(release: str, examples: int) -> list[str]:
    package, _, version = release.partition("==")
    stack = stack_for(Version(version))
    python = Path(release, "bin/python").absolute()
    run((TOOL, "create", release, "--tensorflow", stack, "--no-verify"), **gpu_variables())
    run((find_uv_bin(), "pip", "install", "--no-deps", "--python", python, release))

    checks = run_checks(python, "gpu", only=["save-load"], prove_fused=True)
    found = [f"{check.id}: {check.detail}" for check in checks if check.status != "pass"]
    click.echo(f"{release} proves {', '.join(status.read(python).fused)}")
    legacy = "0" if package == "keras" else "1"
    output = run((python, PROPERTIES, str(examples)), TF_USE_LEGACY_KERAS=legacy)
    errors = json.loads(output.splitlines()[-1])
    return found + [error for error in errors.values() if error]


@script
@click.argument("releases", nargs=-1)
@click.option(
    "--examples", default=10, show_default=True, help="Random settings for each optimizer and rank."
)
def main(releases: tuple[str, ...], examples: int) -> None:
    failed = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for release in releases or every_release():
            found = failures(release, examples)
            click.echo("\n".join(found) or f"{release} agrees")
            if found:
                failed.append(release)
    if failed:
        raise click.ClickException(f"The fused kernels fail with {', '.join(failed)}.")


if __name__ == "__main__":
    main()
