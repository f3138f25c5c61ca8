import json
import subprocess
import sys

import pytest

from tfmetal_setup import NoStackError, UsageError, machine, plan


def sysctl(macos, brand, arm=None, translated=None, virtual=0):
    values = {
        "kern.osproductversion": macos,
        "machdep.cpu.brand_string": brand,
        "hw.optional.arm64": arm,
        "sysctl.proc_translated": translated,
        "kern.hv_vmm_present": virtual,
    }
    return "".join(f"{key}: {value}\n" for key, value in values.items() if value is not None)


def displays(*models):
    screens = [{"_spdisplays_display-serial-number": "C02SERIAL"}]
    return json.dumps(
        {"SPDisplaysDataType": [{"sppci_model": m, "spdisplays_ndrvs": screens} for m in models]}
    )


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """Stand in for macOS's two commands with programs that print their output."""

    def pose(sysctl_output, displays_output=None):
        monkeypatch.setattr(machine.sys, "platform", "darwin")
        (tmp_path / "sysctl").write_text(sysctl_output)
        honest = f'[ "$SYSTEM_VERSION_COMPAT" = 0 ] && /bin/cat {tmp_path}/sysctl'
        monkeypatch.setattr(machine, "_SYSCTL", ("/bin/sh", "-c", honest))
        monkeypatch.setattr(machine, "_DISPLAYS", ("/bin/echo", displays_output or "must not be needed"))

    return pose


XEON = "Intel(R) Xeon(R) W-2140B CPU @ 3.20GHz"
UHD = "Intel UHD Graphics 630"
MACS = [
    ([sysctl("12.6", "Apple M1", 1, 0)], "M1, macOS 12.6", "2.18 gpu"),
    ([sysctl("15.6.1", "Apple M1 Ultra", 1, 0)], "M1 Ultra, macOS 15.6.1", "2.18 gpu"),
    ([sysctl("26.1", "Apple M2", 1, 0)], "M2, macOS 26.1", "2.18 gpu"),
    ([sysctl("31.0", "Apple M9 Extreme", 1, 0)], "M9 Extreme, macOS 31.0", "2.18 gpu"),
    ([sysctl("14.5", "Apple M3 Max", 1, 1)], "M3 Max, macOS 14.5, under Rosetta", "2.18 gpu"),
    (
        [sysctl("12.3", "VirtualApple @ 2.50GHz", 1, 1)],
        "Apple silicon, macOS 12.3, under Rosetta",
        "2.18 gpu",
    ),
    ([sysctl("11.2", "Apple processor", 1, 0, None)], "Apple silicon, macOS 11.2", "2.9 cpu"),
    ([sysctl("15.3", "Apple M1 (Virtual)", 1, 0, 1)], "M1, macOS 15.3, virtual machine", "2.22 cpu"),
    ([sysctl("15.3", XEON, virtual=1)], "Intel, macOS 15.3, virtual machine", "2.16 cpu"),
    (
        [sysctl("13.4", XEON), displays("AMD Radeon RX Vega 64")],
        "Intel, AMD Radeon RX Vega 64, macOS 13.4",
        "2.12 gpu",
    ),
    (
        [sysctl("14.7", XEON), displays(UHD, "Radeon Pro 560X")],
        "Intel, Radeon Pro 560X, macOS 14.7",
        "2.13 gpu",
    ),
    ([sysctl("14.7", XEON), displays(UHD)], f"Intel, {UHD}, macOS 14.7", "2.16 cpu"),
    ([sysctl("14.7", XEON), displays()], "Intel, macOS 14.7", "2.16 cpu"),
]


@pytest.mark.parametrize(("output", "described", "chosen"), MACS, ids=[row[1] for row in MACS])
def test_each_mac_is_recognised_and_gets_its_stack(mac, output, described, chosen):
    mac(*output)
    found = plan()
    assert str(found.machine) == described
    assert f"{found.stack.id} {found.device}" == chosen
    assert "SERIAL" not in repr(found.machine)


def test_a_mac_newer_than_the_matrix_gets_notes(mac):
    mac(sysctl("31.0", "Apple M9", 1, 0))
    chip, macos = plan().notes
    assert "M9" in chip
    assert "macOS 31.0" in macos
    mac(sysctl("15.0", "Apple M4", 1, 0))
    assert plan().notes == ()


@pytest.mark.parametrize("output", [[""], [sysctl("14.7", XEON), "not json"]])
def test_a_command_that_says_nothing_is_an_error_and_never_a_guess(mac, output):
    mac(*output)
    with pytest.raises(NoStackError) as caught:
        machine.detect()
    assert caught.value.code == "undetected"


def test_windows_is_refused_but_can_plan_for_a_mac(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(NoStackError, match="macOS and Linux") as caught:
        machine.detect()
    assert "WSL" in caught.value.hint
    assert machine.describe("15", "M1").kind == "apple-silicon"


@pytest.mark.parametrize("chip", ["M1 Ultra", "m1 ultra", " Apple M1  Ultra ", "m1-ultra", "M1Ultra"])
def test_a_chip_as_people_type_it(chip):
    assert machine.describe("15.6", chip).chip == "M1 Ultra"


@pytest.mark.parametrize(
    ("macos", "chip"), [("15", None), (None, "M1"), ("Sonoma", "M1"), ("15", "nvidia"), ("15", "i7")]
)
def test_a_bad_description_is_refused(macos, chip):
    with pytest.raises(UsageError, match=r"--macos|is not a"):
        machine.describe(macos, chip)


@pytest.mark.parametrize("command", ["create", "verify", "doctor"])
def test_windows_gets_the_refusal_and_not_an_import_error(command):
    code = "import sys, subprocess, click, platformdirs; from tfmetal_setup import cli, machine\n"
    code += "sys.modules['fcntl'] = None; machine.sys = type('sys', (), {'platform': 'win32'}); cli.main()"
    done = subprocess.run([sys.executable, "-c", code, command, "env"], capture_output=True, text=True)
    assert (done.returncode, "WSL" in done.stderr) == (3, True)
