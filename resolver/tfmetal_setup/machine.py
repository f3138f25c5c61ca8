"""The machine to plan for: this one, or a Mac described by flags."""

import json
import platform
import re
import sys
from dataclasses import dataclass
from typing import Literal

from packaging.version import Version

from tfmetal_setup.errors import NoStackError, UsageError

Platform = Literal["apple-silicon", "intel", "linux", "linux-arm"]
Device = Literal["gpu", "cpu"]
Kind = Literal["apple-silicon", "intel-amd", "intel", "linux", "linux-arm"]

# sys_platform and platform_machine, as environment markers see them.
PLATFORMS: dict[Platform, tuple[str, str]] = {
    "apple-silicon": ("darwin", "arm64"),
    "intel": ("darwin", "x86_64"),
    "linux": ("linux", "x86_64"),
    "linux-arm": ("linux", "aarch64"),
}
WINDOWS = "windows"  # a teammate's platform; the tool does not run there

_SYSCTL = (
    "/usr/sbin/sysctl",
    "-i",  # skip the keys that this Mac lacks
    "kern.osproductversion",
    "machdep.cpu.brand_string",
    "hw.optional.arm64",
    "sysctl.proc_translated",
    "kern.hv_vmm_present",
)
_DISPLAYS = ("/usr/sbin/system_profiler", "SPDisplaysDataType", "-json")

# As in "apple m1 ultra" and "m2max". There is no list of chips, so that a new one works. An i7 is Intel's.
_APPLE_CHIP = re.compile(r"(?:apple )?(?P<generation>(?!i)[a-z]\d+(?:[a-z]\b)?) ?(?P<variant>.*)")
_EXAMPLE = 'For example: --macos 15.6 --chip "M1 Ultra". A chip is an Apple chip, intel-amd or intel.'


@dataclass(frozen=True)
class Machine:
    kind: Kind
    macos: Version | None = None
    chip: str = ""
    gpu: str = ""
    virtual: bool = False
    rosetta: bool = False
    described: bool = False  # given by flags, so not the machine that the tool runs on

    @property
    def platform(self) -> Platform:
        return "intel" if self.kind == "intel-amd" else self.kind

    @property
    def architecture(self) -> str:
        """The processor, as uv names it."""
        _, processor = PLATFORMS[self.platform]
        return processor.replace("arm64", "aarch64")

    def markers(self, python: Version) -> dict[str, str]:
        """The values that requirement markers have on this machine."""
        system, processor = PLATFORMS[self.platform]
        values = {
            "os_name": "posix",
            "sys_platform": system,
            "platform_system": system.capitalize(),
            "platform_machine": processor,
            "python_version": f"{python.major}.{python.minor}",
            "python_full_version": f"{python.major}.{python.minor}.{python.micro}",
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
        }
        if self.macos:
            # macOS 11 to 15 run Darwin 20 to 24, and macOS 26 runs Darwin 25.
            darwin = self.macos.major - 1 if self.macos.major >= 26 else self.macos.major + 9
            values["platform_release"] = f"{darwin}.{self.macos.minor}.0"
            values["platform_version"] = f"Darwin Kernel Version {darwin}: RELEASE_{processor.upper()}"
        return values

    def __str__(self) -> str:
        if self.macos is None:
            return f"Linux on {self.architecture}"
        parts = [self.chip, self.gpu, f"macOS {self.macos}"]
        if self.virtual:
            parts.append("virtual machine")
        if self.rosetta:
            parts.append("under Rosetta")
        return ", ".join(part for part in parts if part)


def detect() -> Machine:
    system: str = sys.platform
    if system == "darwin":
        return _detect_mac()
    processor = platform.machine()
    for name, markers in PLATFORMS.items():
        if markers == (system, processor):
            return Machine(name)
    raise NoStackError(
        "unsupported-system",
        f"tfmetal-setup works on macOS and Linux; this is {platform.system()} on {processor}.",
        "On Windows, run it inside WSL. To plan for a Mac from here: tfmetal-setup plan --macos 15 --chip M1",
    )


def _detect_mac() -> Machine:
    values = dict(re.findall(r"^([\w.]+): *(.*?) *$", _output(_SYSCTL), re.MULTILINE))
    if "kern.osproductversion" not in values:
        hint = "Run it outside any sandbox that blocks /usr/sbin/sysctl."
        raise NoStackError("undetected", "sysctl did not report the macOS version.", hint)
    macos = Version(values["kern.osproductversion"])
    brand = values.get("machdep.cpu.brand_string", "")
    virtual = values.get("kern.hv_vmm_present") == "1" or "(Virtual)" in brand

    if values.get("hw.optional.arm64") == "1":  # under Rosetta too
        chip = brand.removeprefix("Apple ").removesuffix(" (Virtual)")
        if not re.match(r"[A-Z]\d", chip):  # some say only "Apple processor"
            chip = "Apple silicon"
        rosetta = values.get("sysctl.proc_translated") == "1"
        return Machine("apple-silicon", macos, chip, virtual=virtual, rosetta=rosetta)

    gpus = [] if virtual else _gpu_names()
    for gpu in gpus:  # the AMD one may be second
        if re.search("AMD|Radeon|FirePro", gpu):
            return Machine("intel-amd", macos, "Intel", gpu)
    return Machine("intel", macos, "Intel", gpus[0] if gpus else "", virtual)


def _gpu_names() -> list[str]:
    """The rest of the output holds serial numbers, so it is never logged."""
    try:
        cards = json.loads(_output(_DISPLAYS))["SPDisplaysDataType"]
    except (ValueError, KeyError):
        hint = f"Check that `{' '.join(_DISPLAYS)}` works."
        raise NoStackError("undetected", "system_profiler did not list this Mac's GPUs.", hint) from None
    return [card.get("sppci_model", "") for card in cards]


def _output(command: tuple[str, ...]) -> str:
    import subprocess

    # Without the variable, a process started by an old binary sees macOS 10.16, or 16.0 for 26.
    variables = {"SYSTEM_VERSION_COMPAT": "0"}
    done = subprocess.run(command, env=variables, capture_output=True, encoding="utf-8", errors="replace")
    return done.stdout


def describe(macos: str | None, chip: str | None, newest_macos: int | None = None) -> Machine:
    """The Mac that `--macos` and `--chip` name, or this machine when neither is given.

    An Apple chip alone has `newest_macos`, if that is given. An Intel Mac's stack depends on its macOS.
    """
    if macos is None and chip and newest_macos and "intel" not in str(chip).lower():
        macos = str(newest_macos)
    if macos is None and chip is None:
        return detect()
    if macos is None or chip is None:
        message = f"--chip {chip} needs --macos here." if chip else "--macos needs --chip."
        raise UsageError("bad-machine", message, _EXAMPLE)
    if not isinstance(macos, str) or not re.fullmatch(r"[1-9][0-9](\.[0-9]{1,3}){0,2}", macos.strip()):
        raise UsageError("bad-machine", f"{macos!r} is not a macOS version.", _EXAMPLE)
    version = Version(macos)

    words = " ".join(re.split(r"[\s_-]+", str(chip).strip().lower()))
    if words == "intel":
        return Machine("intel", version, "Intel", described=True)
    if words == "intel amd":
        return Machine("intel-amd", version, "Intel", "AMD GPU", described=True)
    apple = _APPLE_CHIP.fullmatch(words)
    if not apple:
        raise UsageError("bad-machine", f"{chip!r} is not a Mac's chip.", _EXAMPLE)
    name = f"{apple['generation'].upper()} {apple['variant'].title()}".strip()
    return Machine("apple-silicon", version, name, described=True)
