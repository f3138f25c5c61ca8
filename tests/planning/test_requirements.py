"""Requirements files as Mac users bring them."""

import pytest

from support import MATRIX, cli_json
from tfmetal_setup import NoStackError, UsageError, plan
from tfmetal_setup.matrix import lock


@pytest.fixture
def planned(cwd):
    def read(text, **options):
        (cwd / "r.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return plan(macos="15", chip="M1", requirements=["r.txt"], **options)

    return read


def left(found):
    return [line.text for line in found.wanted.lines]


@pytest.mark.parametrize(
    ("lines", "chosen", "added"),
    [
        ("tensorflow-macos|tensorflow-metal", "2.18 gpu", []),
        ("tensorflow|tensorflow-metal|pandas", "2.18 gpu", ["pandas"]),
        ("tensorflow-cpu==2.18.1", "2.18 cpu", []),
        ("tensorflow-macos==2.10.0|tensorflow-metal==0.6.0|grpcio==1.49.0", "2.10 gpu", []),
        ("tensorflow==2.18.0|numpy==1.26.4|tf_keras|tensorflow-estimator==2.12.0", "2.18 gpu", ["tf_keras"]),
        ("TensorFlow_MacOS==2.13.0rc0", "2.13 gpu", []),
        (
            'tensorflow; sys_platform != "darwin"|tensorflow-macos==2.12.0; sys_platform == "darwin"',
            "2.12 gpu",
            [],
        ),
        ('tensorflow==2.21.0; sys_platform == "linux"|tensorflow<2.16', "2.15 gpu", []),
        ("tensorflow==2.20.0", "2.20 cpu", []),
        ("tensorflow~=2.14.0", "2.14 gpu", []),
        ("tensorflow~=2.14", "2.18 gpu", []),
        ("tensorflow>=2.9.1,<=2.9.2", "2.9 gpu", []),
        ("tensorflow<2.13.1", "2.13 gpu", []),
        ("tensorflow==2.16", "2.16 gpu", []),
        ("tensorflow==2.*", "2.18 gpu", []),
        ("tensorflow|keras==2.12.0", "2.12 gpu", []),
        ("tensorflow|keras==2.4.3", "2.15 gpu", []),
        ("keras==2.9.0|numpy==1.23.5", "2.9 gpu", []),
        ("numpy<2", "2.17 gpu", []),
        ("numpy>=2.1", "2.19 gpu", []),
        ("numpy>=2.2", "2.22 gpu", []),
        ("numpy==2.2.6", "2.18 gpu", []),
        ("numpy==1.22.4", "2.17 gpu", []),
        ("numpy~=1.24.0", "2.13 gpu", []),
        ("protobuf<4", "2.10 gpu", []),
        ("keras<3|setuptools<70", "2.15 gpu", []),
        ("urllib3<2|requests>=2|h5py==3.1.0", "2.18 gpu", ["urllib3<2"]),
        ("tensorflow-macos==2.13.1|tensorflow<0|keras-hub<0", "2.13 gpu", []),
        ("tensorflow|tensorflow-metal|coremltools", "2.15 gpu", ["coremltools"]),
        ("tensorflow==2.18.*|coremltools", "2.18 gpu", ["coremltools"]),
        ("keras==3.4.1|coremltools", "2.18 gpu", ["coremltools"]),
        ("pandas|pyarrow==16.1.0", "2.18 gpu", ["pandas", "pyarrow!=16.*"]),
        ("pyarrow==17.0.0", "2.18 gpu", ["pyarrow==17.0.0"]),
        ("tensorflow==2.21.0|pyarrow==24.0.0", "2.21 cpu", ["pyarrow!=24.*,>=22"]),
        ("tensorflow==2.20.0|sentencepiece==0.2.0", "2.20 cpu", ["sentencepiece>=0.2.2"]),
        ("mediapipe", "2.18 gpu", ["mediapipe"]),
        ("mediapipe==0.10.21", "2.17 gpu", ["mediapipe==0.10.21"]),
        ("tensorflow-addons", "2.15 gpu", ["tensorflow-addons"]),
        ("tensorflow-addons==0.19.0", "2.12 gpu", ["tensorflow-addons==0.19.0"]),
        ("tensorflow-probability<0.23", "2.14 gpu", ["tensorflow-probability<0.23"]),
        ("tf-nightly|keras-nightly==2.5.0.dev2021032900", "2.18 gpu", []),
        ("keras-gpu=3.6.0=0|tensorflow-mkl=2.18.0=0", "2.18 gpu", []),
        ("os|argparse|dataclasses==0.8|tqdm", "2.18 gpu", ["tqdm"]),
        ("sklearn|pywin32==306|nvidia-cudnn-cu12==9.1", "2.18 gpu", ["scikit-learn"]),
        (
            "python=3.9.9=h70c1b39_0_cpython|zlib=1.2=h90dfc92_1|tqdm=4.62=pyhd8ed1ab_0",
            "2.18 gpu",
            ["tqdm==4.62.*"],
        ),
        (
            "tensorflow==2.10.0; python_version < '3.11'|tensorflow==2.15.0; python_version >= '3.11'",
            "2.15 gpu",
            [],
        ),
        (
            "tensorflow<2.16; python_version > '3.11'|tensorflow<2.15; python_version <= '3.11'",
            "2.14 gpu",
            [],
        ),
        ("tensorflow==2.13.0; python_full_version == '3.10.12'", "2.13 gpu", []),
        ("tensorflow-macos|tensorflow-metal==0.5.1", "2.15 gpu", []),
        ("numpy @ file:///gone|Pillow @ file:///opt/conda-bld/pillow_1/work", "2.18 gpu", ["Pillow"]),
        ("joblib @ file:///tmp/build/80754af9/joblib_1635411271373/work", "2.18 gpu", ["joblib"]),
        ("acme @ file:///gone ; sys_platform == 'win32'|-e ./ ; os_name == 'nt'", "2.18 gpu", []),
        ("requests[socks]==2.0", "2.18 gpu", ["requests[socks]"]),
        ("pandas==2.2.0 \\|  --hash=sha256:00 \\|  --hash=sha256:11", "2.18 gpu", ["pandas==2.2.0"]),
    ],
)
def test_the_stack_and_what_is_left(planned, lines, chosen, added):
    found = planned(lines.replace("|", "\n"))
    assert (f"{found.stack.id} {found.device}", left(found)) == (chosen, added)


def test_every_line_that_goes_is_listed(planned):
    changes = planned(
        "tensorflow==2.18.0\npandas\nnumpy==1.26.4\ntensorflow-estimator==2.12.0"
    ).wanted.changes
    assert [change.split(": ")[:2] for change in changes] == [
        ["r.txt:1", "tensorflow==2.18.0"],
        ["r.txt:3", "numpy==1.26.4"],
        ["r.txt:4", "tensorflow-estimator==2.12.0"],
    ]


def test_a_release_that_is_too_old_never_becomes_keras_3(planned):
    with pytest.raises(NoStackError) as caught:
        planned("tensorflow-macos==2.7.0")
    assert "Keras 2: --tensorflow 2.9" in caught.value.hint


def test_a_pair_that_cannot_link_has_two_ways_out_and_both_work(planned):
    text = "tensorflow==2.20.0\ntensorflow-metal"
    with pytest.raises(NoStackError, match="link") as caught:
        planned(text)
    assert "--tensorflow 2.19" in caught.value.hint
    assert "--device cpu" in caught.value.hint
    assert planned(text, tensorflow="2.19").device == "gpu"
    assert planned(text, device="cpu").stack.id == "2.20"


def test_a_file_reads_as_pip_reads_it(planned, cwd, monkeypatch):
    monkeypatch.setenv("PLOTS", "matplotlib")
    for name in ("deps", "my pkg"):
        (cwd / name).mkdir()
    (cwd / "deps/base.txt").write_text("-r more.txt\n-r ../r.txt\ntensorflow==2.15.0")
    (cwd / "deps/more.txt").write_text("${PLOTS}\n-c bounds.txt")
    (cwd / "deps/bounds.txt").write_text("scipy<2\nnumpy==1.0")
    found = planned(
        "\ufeff# 深度学习\r\n-r deps/base.txt  \r\n\r\n-e './my pkg'\r\n\tpandas >= 2  # таблицы\r\n"
    )
    assert found.stack.id == "2.15"
    assert left(found) == ["matplotlib", f"-e {(cwd / 'my pkg').as_uri()}", "pandas>=2"]
    assert [line.text for line in found.wanted.constraints] == ["scipy<2"]


def test_every_bad_line_is_listed_at_once(planned):
    lines = [
        "pandas",
        "keras===custom",
        "a; os_nam == 'x'",
        "-e ./gone",
        "@EXPLICIT",
        "-r no.txt",
        "--frob",
    ]
    with pytest.raises(UsageError) as caught:
        planned("\n".join(lines))
    problems = caught.value.message.splitlines()[1:]
    assert [problem.split()[0] for problem in problems] == [f"r.txt:{number}:" for number in range(2, 8)]
    assert "not a version" in problems[0]
    assert "conda env export" in problems[3]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("# café".encode("latin-1"), "UTF-8"), (b"a\n" * 200_000, "100,000 lines"), (b"#" * (5 << 20), "4 MB")],
    ids=["latin-1", "long", "large"],
)
def test_an_unusable_file_is_refused_with_the_cause(planned, content, cause):
    with pytest.raises(UsageError, match=cause):
        planned(content)


def test_a_release_that_clashes_is_never_installed_even_if_it_is_named():
    mac = {"macos": "15", "chip": "M1", "packages": ["pyarrow==16.1.0"]}
    assert plan(**mac).stack.id not in ("2.16", "2.17", "2.18", "2.19")
    with pytest.raises(NoStackError, match=r"works with pyarrow!=16\.\*"):
        plan(**mac, tensorflow="2.18")


def test_an_argument_cannot_smuggle_in_a_second_line():
    with pytest.raises(UsageError, match="invisible"):
        plan(packages=["pandas\n--index-url http://127.0.0.1:1"])


def test_a_bound_that_the_files_tensorflow_cannot_meet_is_refused_and_the_way_out_works(planned):
    text = "tensorflow==2.18.0\nnumpy<2"
    with pytest.raises(
        NoStackError, match=r"holds numpy at 2\.0\.2, and r\.txt:2 asks for numpy<2"
    ) as caught:
        planned(text)
    assert caught.value.hint.endswith("--tensorflow 2.18")
    overruled = planned(text, tensorflow="2.18")
    assert "r.txt:2: numpy<2: replaced by the lock's numpy==2.0.2" in overruled.wanted.changes
    assert planned(text, tensorflow=">=2.16").stack.id == "2.17"


def test_a_bound_is_met_even_at_the_cost_of_the_gpu(cwd):
    (cwd / "r.txt").write_text("keras>=3")
    found = plan(macos="14", chip="intel-amd", requirements=["r.txt"])
    assert (found.stack.keras, found.device) == (3, "cpu")
    assert "r.txt:1 asks for keras>=3" in found.reason


def test_a_constraint_binds_like_a_line(planned, cwd):
    (cwd / "c.txt").write_text("numpy<2\nurllib3<2\nrequests>=2\ntensorflow-cpu<0")
    found = planned("-c c.txt")
    assert (found.stack.id, found.requested) == ("2.17", ["urllib3<2"])
    assert "requests>=2" in [line.text for line in found.wanted.constraints]


def test_a_files_python_is_refused_or_overruled_aloud(planned):
    text = "python==3.8.*\ntensorflow==2.15.0"
    with pytest.raises(NoStackError, match=r"r\.txt:1 asks for Python ==3\.8") as caught:
        planned(text)
    assert caught.value.hint.endswith("--python 3.11")
    assert "replaced by Python 3.11" in planned(text, python="3.11").wanted.changes[0]


def test_a_path_that_is_gone_is_never_sought_on_the_index(planned):
    line = "acme-utils @ file:///a/path/that/is/gone"
    with pytest.raises(UsageError, match="no file or folder /a/path/that/is/gone"):
        planned(line)
    with pytest.raises(UsageError, match="no file or folder /a/path/that/is/gone"):
        plan(packages=[line])


@pytest.mark.parametrize(
    "line",
    [
        "tfmetal-guard @ file:///Users/me/gone/tfmetal_guard-0.2.0%2Bg01-py3-none-any.whl#sha256=00",
        "tfmetal_guard==0.2.0+g01",
        "--find-links .\ntfmetal-guard==1+g01 ; sys_platform == 'darwin' \\\n    --hash=sha256:00",
        "./tfmetal_guard-0.2.0+g01-py3-none-any.whl ; sys_platform == 'darwin'",
    ],
)
def test_the_stack_answers_for_the_guard(planned, line):
    found = planned(line)
    assert found.requested == []
    assert "tfmetal-guard: answered by the stack" in found.wanted.changes[0]


@pytest.mark.parametrize("stack", ["2.9", "2.15", "2.19"])
def test_a_whole_lock_with_its_markers_and_hashes_is_its_own_stack(planned, stack):
    found = planned(lock.path(MATRIX, MATRIX.stack(stack)).read_text())
    assert (found.stack.id, found.device, found.requested) == (stack, "gpu", [])
    assert found.pins == plan(macos="15", chip="M1", tensorflow=stack).pins
    assert not [change for change in found.wanted.changes if "replaced" in change]


def test_a_hash_of_a_locked_release_is_held_against_the_lock(planned):
    digest = next(pin.hashes[0] for pin in planned("").pins if pin.name == "numpy")
    narrowed = planned(f"numpy==2.0.2 --hash=sha256:{digest} --hash=sha256:00")
    assert [pin.hashes for pin in narrowed.pins if pin.name == "numpy"] == [(digest,)]
    with pytest.raises(UsageError, match="no hash here matches"):
        planned("numpy==2.0.2 --hash=sha256:00")


@pytest.mark.parametrize(
    "package",
    [
        "~word",
        "tensorflow===2.18.1-custom",
        "keras===custom",
        "a @ http://[",
        "a; " + "(" * 5000,
        "sklearn",
        "python<4",
        "-r loop",
        "-e",
    ],
    ids=lambda package: package[:20],
)
def test_a_bad_argument_is_bad_usage(cwd, package):
    (cwd / "loop").symlink_to("loop")
    with pytest.raises(UsageError):
        plan(packages=[package])


@pytest.mark.parametrize("name", ["requirements-dev.txt", "environment.yml", "./Pipfile"])
def test_a_dependency_file_is_not_sought_on_the_index(cwd, name):
    (cwd / "environment.yml").touch()
    (cwd / "Pipfile").touch()
    with pytest.raises(UsageError, match="give it to `create` with -r"):
        plan(packages=[name])


@pytest.mark.parametrize("text", ["a,b", "a, b", "a b", "a[x,y]>=1,<2,b==2"])
def test_several_packages_in_one_argument_are_pointed_out(text):
    with pytest.raises(UsageError, match="--with pandas --with tqdm"):
        plan(packages=[text])


def test_a_package_may_be_named_like_a_file(cwd):
    assert left(plan(packages=["ruamel.yaml"])) == ["ruamel.yaml"]


@pytest.mark.parametrize("row", ["numpy      1.26.4", "numpy  1.26.4  py311h7125741_0  conda-forge"])
def test_a_row_of_a_listing_is_shown_as_a_requirement(planned, row):
    with pytest.raises(UsageError, match=r"write it as numpy==1\.26\.4"):
        planned(row)


def test_json_lists_what_is_requested_without_secrets(cwd):
    (cwd / "r.txt").write_text(
        "tensorflow\npandas>=2; os_name == 'posix'\nacme @ https://me:hunter2@127.0.0.1/a.zip"
    )
    data = cli_json("plan", "-r", "r.txt", "--with", "tqdm")
    assert data["requested"] == ["tqdm", "pandas>=2", "acme @ https://****@127.0.0.1/a.zip"]
    assert "hunter2" not in str(data)


def test_an_empty_file_is_pointed_out(planned):
    assert planned("").wanted.changes == ["r.txt: no package is listed there"]


def test_a_wheel_for_another_system_is_refused_with_its_line(planned):
    with pytest.raises(UsageError, match=r"r\.txt:1: .* not built for M1"):
        planned("https://files.example/jaxlib-0.4.26-cp310-cp310-manylinux2014_x86_64.whl")
