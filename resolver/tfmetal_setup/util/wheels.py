"""Write a small pure-Python wheel, the same bytes every time.

The format: https://packaging.python.org/en/latest/specifications/binary-distribution-format/
"""

import base64
import hashlib
import io
import zipfile
from collections.abc import Mapping

_READABLE_FILE = 0o100644 << 16  # a zip archive keeps the mode in the high half of its attributes


def build(name: str, version: str, files: Mapping[str, bytes], platform: str = "any") -> tuple[str, bytes]:
    """The wheel's file name and content. `files` may include a METADATA to use in place of the plain one."""
    info = metadata_folder(name, version)
    members = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-{platform}\n".encode(),
        **files,
    }
    members[f"{info}/RECORD"] = record(info, members)

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in members.items():
            member = zipfile.ZipInfo(path)  # dated 1980, and not today
            member.external_attr = _READABLE_FILE
            archive.writestr(member, content)
    file_name = info.removesuffix(".dist-info") + f"-py3-none-{platform}.whl"
    return file_name, buffer.getvalue()


def members(wheel: bytes) -> dict[str, bytes]:
    """The files in a wheel, by path."""
    with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
        return {path: archive.read(path) for path in archive.namelist()}


def sha256(wheel: bytes) -> str:
    return hashlib.sha256(wheel).hexdigest()


def digest(content: bytes) -> str:
    """As a RECORD spells it."""
    return f"sha256={encode(hashlib.sha256(content).digest())}"


def encode(raw_digest: bytes) -> str:
    return base64.urlsafe_b64encode(raw_digest).decode().rstrip("=")


def metadata_folder(name: str, version: str) -> str:
    return f"{name.replace('-', '_')}-{version}.dist-info"


def record(info: str, files: Mapping[str, bytes]) -> bytes:
    """The RECORD, in the metadata folder `info`, that lists these files and itself."""
    rows = []
    for path, content in files.items():
        rows.append(f"{path},{digest(content)},{len(content)}\n")
    rows.append(f"{info}/RECORD,,\n")
    return "".join(rows).encode()
