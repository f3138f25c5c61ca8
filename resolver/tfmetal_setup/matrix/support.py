"""Which stacks a machine can install, and which of those can use its GPU."""

from packaging.version import Version

from tfmetal_setup.machine import Machine
from tfmetal_setup.matrix import Matrix, Stack, applying


def unavailable(machine: Machine, stack: Stack) -> str:
    """Why this stack cannot be installed on this machine at all; empty if it can."""
    build = stack.builds.get(machine.platform)
    if build is None:
        return f"it is not published for {machine.platform}"
    if build.macos and machine.macos and machine.macos < build.macos:
        return f"it needs macOS {build.macos}"
    return ""


def obstacle(machine: Machine, matrix: Matrix, stack: Stack, python: Version) -> str:
    """Why this stack cannot use this machine's GPU; empty if it can."""
    if machine.virtual:
        return "a virtual machine has no GPU that Apple's plugin can use"
    if machine.kind == "intel":
        return "Apple's plugin needs Apple silicon or an AMD GPU"
    if not stack.builds[machine.platform].plugin_version:
        if machine.macos is None:
            return "Apple's plugin runs only on macOS"
        if stack.note and not stack.plugin_versions:
            return f"no release of Apple's plugin works with {stack.id}: {stack.note}"
        return f"no release of Apple's plugin works with {stack.id} on this kind of Mac"
    rules = applying(matrix.no_gpu, stack.situation(machine, python, "gpu"))
    return rules[0].why if rules else ""


def gpu_stacks(machine: Machine, matrix: Matrix) -> list[Stack]:
    """The stacks that can use this machine's GPU, newest first."""
    stacks = [stack for stack in matrix.newest_first() if not unavailable(machine, stack)]
    return [each for each in stacks if not all(obstacle(machine, matrix, each, on) for on in each.pythons)]
