"""Make every process of this Python take Linux for a Mac with Apple silicon. `make newest` runs it.

Only the answers of macOS's commands change, the user's folders and the name of the processor. The
environments that the quick tests build still run Linux, and their wheels are pure Python.
"""

import sys
import sysconfig
from pathlib import Path

SYSCTL = "kern.osproductversion: 15.6\nmachdep.cpu.brand_string: Apple M2\nhw.optional.arm64: 1"


def pose():
    import platformdirs.macos

    from tfmetal_setup import machine
    from tfmetal_setup.util import interpreter, process

    platformdirs.PlatformDirs = platformdirs.macos.MacOS
    machine._SYSCTL = ("/bin/echo", SYSCTL)
    detect = machine.detect
    machine.detect = lambda: machine._detect_mac() if machine.sys.platform == "linux" else detect()
    interpreter._PROBE = interpreter._PROBE.replace("platform.machine()", "'arm64'")

    def run_with_arm_pythons(*arguments, run=process.run, **options):
        done = run(*arguments, **options)
        if "--only-installed" in done.args:  # uv's list of Pythons
            done.stdout = done.stdout.replace('"arch":"x86_64"', '"arch":"aarch64"')
        return done

    process.run = run_with_arm_pythons


if __name__ == "__main__" and sys.platform != "darwin":
    if sys.prefix == sys.base_prefix:
        sys.exit("Run this with the Python of a virtual environment of its own.")
    # Python reads .pth files by name, and this one must follow the one that finds the tool.
    hook = Path(sysconfig.get_path("purelib"), "zz_pose_as_mac.pth")
    module = hook.with_name("pose_as_mac.py")
    module.write_text(Path(__file__).read_text())
    hook.write_text("import pose_as_mac; pose_as_mac.pose()\n")
