"""A package index on loopback that can misbehave, and a matrix of tiny packages to install from it.

These stand in for TensorFlow only where the installer is under test, and never pass a check.
"""

import base64
import contextlib
import hashlib
import http.server
import os
import shutil
import socketserver
import sys
import threading

from packaging.utils import canonicalize_name

from tfmetal_setup.machine import PLATFORMS
from tfmetal_setup.matrix import lock
from tfmetal_setup.util import wheels

PYTHON = "{}.{}".format(*sys.version_info)
PASSWORD = "hunter2-s3cret"

# With TOY_HANG set, the checks get as far as importing it.
TENSORFLOW = b"""
import os, time
if os.environ.get("TOY_HANG"):
    open(os.environ["TOY_HANG"], "w").close()
    time.sleep(120)
"""
SCRIPT = b"[console_scripts]\ntoy = toy:main\n"
RELEASES = {
    ("tensorflow-cpu", "2.18.1"): ["numpy<3", "requests"],
    ("tensorflow-cpu", "2.15.1"): ["numpy<2", "requests"],
    ("tensorflow", "2.22.1"): [],
    ("numpy", "1.26.4"): [],
    ("numpy", "2.0.2"): [],
    ("numpy", "2.6.0"): [],
    ("requests", "2.30.0"): [],
    ("requests", "2.32.0"): [],
    ("toy", "1.0"): ["numpy"],
    ("plot", "1.0"): ["numpy>=1"],
    ("plot", "2.0"): ["numpy>=2.6"],
    ("old-client", "1.0"): ["requests<2.31"],
    ("new-client", "1.0"): ["requests>=2.32"],
    ("old-science", "1.0"): ["numpy<2"],
    ("future-science", "1.0"): ["numpy>=2.6"],
    ("layers", "1.0"): ["tensorflow>=2.18,<2.19"],
    ("layers", "2.0"): ["tensorflow>=2.22"],
}
LOCKS = {
    "2.18": {"tensorflow-cpu": "2.18.1", "numpy": "2.0.2", "requests": "2.32.0"},
    "2.15": {"tensorflow-cpu": "2.15.1", "numpy": "1.26.4", "requests": "2.32.0"},
}


def wheel(name, version, needs=(), module=None):
    module = module or ("tensorflow" if name.startswith("tensorflow") else name.replace("-", "_"))
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    code = f"__version__ = {version!r}\nmain = print\n".encode() + TENSORFLOW * (module == "tensorflow")
    head = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"]
    files = {
        f"{module}/__init__.py": code,
        f"{info}/METADATA": "".join(head + [f"Requires-Dist: {need}\n" for need in needs]).encode(),
    }
    return wheels.build(
        name, version, files | ({f"{info}/entry_points.txt": SCRIPT} if name == "toy" else {})
    )


WHEELS = dict(wheel(name, version, needs) for (name, version), needs in RELEASES.items())


def write_matrix(folder, locks=LOCKS):
    (folder / "locks").mkdir(parents=True)
    text = f"""
format = 1
updated = 2027-01-01
python = "{PYTHON}"
newest_macos = 27
newest_chip = 5
held = ["numpy"]
distributions = ["tensorflow", "tensorflow-cpu"]
"""
    for id, pins in locks.items():
        text += f'[[stacks]]\ntensorflow = "{id}.1"\nkeras = {2 + (id == "2.18")}\npythons = ["{PYTHON}"]\n'
        for platform, (system, _) in PLATFORMS.items():
            macos = ', macos = "11"' * (system == "darwin")
            text += f'builds.{platform} = {{ distribution = "tensorflow-cpu"{macos} }}\n'
        digests = {
            name: hashlib.sha256(wheel(name, v, RELEASES[name, v])[1]).hexdigest() for name, v in pins.items()
        }
        (folder / "locks" / f"{id}.txt").write_text(
            lock.text(lock.Pin(n, v, (digests[n],)) for n, v in pins.items())
        )
    (folder / "matrix.toml").write_text(text)
    return folder / "matrix.toml"


@contextlib.contextmanager
def serving(folder, monkeypatch, uv_cache):
    """Make a new index and its matrix the only ones that the tool knows, with all its files in `folder`."""
    shutil.copytree(uv_cache, folder / ".cache", dirs_exist_ok=True)
    for name in [
        name
        for name in os.environ
        if name.startswith(("UV_", "PIP_", "SSL_")) or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
    with Index() as server:
        monkeypatch.setenv("UV_DEFAULT_INDEX", server.url)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
        monkeypatch.setenv("UV_CACHE_DIR", str(folder / ".cache"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / ".cache"))
        # Logs go under HOME on a Mac, and under XDG_STATE_HOME on Linux.
        monkeypatch.setenv("HOME", str(folder / ".state"))
        monkeypatch.setenv("XDG_STATE_HOME", str(folder / ".state"))
        monkeypatch.setenv("TFMETAL_SETUP_MATRIX", str(write_matrix(folder / ".team")))
        monkeypatch.setenv("TFMETAL_SETUP_PYTHON", sys.executable)
        yield server


class Index(http.server.ThreadingHTTPServer):
    """`faults` maps a part of a path to stall, drop, missing or corrupt. They act while `armed()`."""

    def __init__(self, files=WHEELS):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.faults, self.asked = dict(files), {}, []
        self.lists_hashes = False
        self.password, self.armed = None, lambda: True
        self.stalled, self.release = threading.Event(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/simple"
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()

    def server_bind(self):
        """HTTPServer's own asks for this machine's full name, which takes half a minute on some Macs."""
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.server_address

    def url_with(self, password):
        return self.url.replace("//", f"//alice:{password}@")

    def handle_error(self, request, address):
        """A client that was killed is no news."""

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        index, name = self.server, self.path.strip("/").split("/")[-1]
        index.asked.append(self.path)
        fault = next(
            (fault for part, fault in index.faults.items() if part in self.path and index.armed()), None
        )
        expected = index.password and "Basic " + base64.b64encode(f"alice:{index.password}".encode()).decode()
        if expected and self.headers["Authorization"] != expected:
            return self.send_error(401)
        if fault == "stall":
            index.stalled.set()
            index.release.wait(60)
        listed = [file for file in index.files if canonicalize_name(file.split("-")[0]) == name]
        hashes = {file: f"#sha256={wheels.sha256(index.files[file])}" * index.lists_hashes for file in listed}
        links = [f'<a href="/files/{file}{hashes[file]}">{file}</a>' for file in listed]
        body = index.files.get(name) or "".join(links).encode()
        if fault == "missing" or not body:
            return self.send_error(404)
        if fault == "corrupt":
            body = wheel(name.split("-")[0], name.split("-")[1], ["malware"])[1]
        self.send_response(200)
        self.send_header("Content-Type", "application/zip" if name in index.files else "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.command == "GET" and self.wfile.write(body[: 40 if fault == "drop" else None])

    do_HEAD = do_GET
