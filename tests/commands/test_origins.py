"""A package comes from where it first came from, and no secret in its address reaches a file."""

import contextlib
import itertools
import os
import random
import re
import sys
from pathlib import Path

import pytest

import toy
from accidents import contents
from support import HERE, cli, run_python, uv, versions
from tfmetal_setup import InstallError, NoStackError, add, create, export, upgrade
from tfmetal_setup.environment import origins
from tfmetal_setup.util import addresses, wheels

TOKEN = "Zx9Token77"


def wheel(who, version="1.0", name="acme", needs=()):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += "".join(f"Requires-Dist: {need}\n" for need in needs)
    members = {f"{wheels.metadata_folder(name, version)}/METADATA": metadata.encode()}
    return wheels.build(name, version, members | {f"{name}.py": f"WHO = {who!r}".encode()})


def who(env, name="acme"):
    return run_python(env, f"import {name}; print({name}.WHO)")


@pytest.fixture
def private(index):
    """An index with our `acme`. The main index has a stranger's, with the same number."""
    index.files.update([wheel("stranger"), wheel("stranger", "2.0")])
    with toy.Index(dict([wheel("ours")])) as server:
        yield server


def make(source):
    Path("r.txt").write_text(f"{source}\nacme==1.0\n")
    create("env", requirements=["r.txt"], verify=False)
    assert who("env") == "ours"


def rebuild(**options):
    """A moved environment is built again."""
    Path("env").rename("moved")
    try:
        return upgrade("moved", verify=False, **options)
    finally:
        Path("moved").rename("env")


@pytest.mark.parametrize("option", ["--extra-index-url", "--index-url", "--find-links"])
def test_the_origin_is_kept_through_upgrade_add_and_export(private, index, option):
    Path("wheels").mkdir()
    Path("wheels", wheel("ours")[0]).write_bytes(wheel("ours")[1])
    make(f"{option} {'wheels' if option == '--find-links' else private.url}")
    index.files.update([toy.wheel("client", "1.0", ["acme"])])
    index.asked.clear()

    assert add("env", ["client"], verify=False).changes == ("client 1.0",)
    with pytest.raises(NoStackError):
        add("env", ["acme>=2"], verify=False)
    export("out.txt", env="env")
    uv("venv", "--python", sys.executable, "theirs")
    uv("pip", "install", "--python", "theirs", "-r", "out.txt")
    rebuild()
    assert who("env") == who("theirs") == "ours"
    assert not [path for path in index.asked if "acme" in path]


def test_a_package_whose_origin_has_lost_it_is_named_and_not_replaced(private):
    make(f"--extra-index-url {private.url}")
    private.files.clear()
    with pytest.raises(NoStackError, match=r"acme: it came from .* which no longer has"):
        rebuild()
    assert who("env") == "ours"


def test_the_command_for_a_new_environment_names_the_private_package_that_it_leaves_out(private):
    make(f"--extra-index-url {private.url}")
    with pytest.raises(NoStackError) as caught:
        add("env", ["numpy<2"], verify=False)
    command, note = caught.value.hint.splitlines()
    assert "tfmetal-setup create" in command
    assert "acme" not in command
    assert note.endswith("add it afterwards: acme")


def test_a_token_reaches_no_file_and_is_asked_for_when_it_is_needed(private, monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", TOKEN)
    private.password = toy.PASSWORD
    address = private.url_with(toy.PASSWORD).replace("/simple", "/${ACME_TOKEN}/simple")
    make(f"--extra-index-url {address}")
    monkeypatch.delenv("ACME_TOKEN")
    with pytest.raises(NoStackError, match="set ACME_TOKEN, or give a file"):
        rebuild()

    monkeypatch.setenv("ACME_TOKEN", TOKEN)
    rebuild(requirements=["r.txt"])
    assert who("env") == "ours"
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", addresses.expand(address))
    assert "acme @ http" in export("out.txt", env="env").text
    written = b"".join(
        data for path, data in contents(Path.cwd()).items() if path != "r.txt" and ".cache" not in path
    )
    assert TOKEN.encode() not in written
    assert toy.PASSWORD.encode() not in written


@pytest.mark.slow
@pytest.mark.parametrize("place", ["file", "variable in a file", "settings"])
def test_a_token_that_looks_like_a_word_reaches_no_file(private, monkeypatch, place):
    address = private.url.replace("/simple", "/sesame/simple")
    monkeypatch.setenv("WORD", "sesame")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", address if place == "settings" else "")
    typed = address.replace("sesame", "${WORD}") if "variable" in place else address
    make("" if place == "settings" else f"--extra-index-url {typed}")
    for variable in addresses.variables_in(Path("env/tfmetal-origins.json").read_text()):
        monkeypatch.setenv(variable, "sesame")
    assert "acme @ http" in export("out.txt", env="env").text
    rebuild()
    assert who("env") == "ours"
    files = contents(Path.cwd())
    assert not [
        path for path in files if b"sesame" in files[path] and path != "r.txt" and ".cache" not in path
    ]


@pytest.mark.slow
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_plain_token_in_a_files_address_is_not_exported(private, monkeypatch, by_hand):
    address = private.url.replace("/simple", f"/${{WORD}}/{wheel('ours')[0]}")
    monkeypatch.setenv("WORD", "sesame")
    Path("r.txt").write_text("" if by_hand else f"acme @ {address}")
    cli("create", "env", "-r", "r.txt", "--no-verify", env=os.environ)
    monkeypatch.delenv("WORD")
    if by_hand:
        uv("pip", "install", "--python", "./env", address.replace("${WORD}", "sesame"))
    rebuild()
    text = export("out.txt", env="env").text
    assert "sesame" not in text
    assert by_hand or f"acme @ {address}\n" in text

    monkeypatch.setenv(*addresses.variables_in(text), "sesame")
    uv("venv", "--python", sys.executable, "theirs")
    uv("pip", "install", "--python", "theirs", "-r", "out.txt")
    assert who("theirs") == "ours"


def test_a_fork_of_a_locked_package_is_carried(index):
    create("env", verify=False)
    name, content = wheel("fork", "2.32.0", "requests")
    Path(name).write_bytes(content)
    uv("pip", "install", "--python", "./env", "--reinstall", name)
    rebuild()
    assert who("env", "requests") == "fork"


def test_a_package_of_unknown_origin_is_not_swapped_for_a_strangers_of_the_same_number(private):
    create("env", verify=False)
    uv("pip", "install", "--python", "./env", "--default-index", private.url, "acme")
    with pytest.raises(NoStackError, match="acme"):
        rebuild()
    assert who("env") == "ours"
    Path("r.txt").write_text(f"--extra-index-url {private.url}\nacme\n")
    rebuild(requirements=["r.txt"])
    assert who("env") == "ours"


@pytest.fixture(params=["--extra-index-url", "--find-links"])
def publish(request, index, cwd):
    """Put wheels in a private place, and return the option line that names it."""
    folder = cwd / "wheels"
    folder.mkdir()
    with toy.Index({}) as server:
        index.lists_hashes = server.lists_hashes = True

        def publish(*files):
            server.files.update(files)
            for name, content in files:
                (folder / name).write_bytes(content)
            return f"{request.param} {folder if request.param == '--find-links' else server.url}"

        yield publish


def add_from(source, line):
    Path("r.txt").write_text(f"{source}\n{line}\n")
    return add("env", requirements=["r.txt"], verify=False)


@pytest.mark.parametrize("config", [{}, {"UV_CONFIG_FILE": "uv.toml"}, {"UV_NO_CONFIG": "1"}])
def test_a_private_place_is_asked_first_for_a_package_and_for_its_needs(index, publish, monkeypatch, config):
    index.files.update([wheel("stranger", "9.0"), wheel("stranger", "1.0", "part")])
    create("env", verify=False)
    Path("uv.toml").write_text(f'[[index]]\nurl = "{index.url}"\n')
    for name, value in config.items():
        monkeypatch.setenv(name, value)
    add_from(publish(wheel("ours", needs=["part"]), wheel("ours", name="part")), "acme")
    assert (who("env"), who("env", "part")) == ("ours", "ours")


SLOTS = ["file index", "second file index", "file folder", "pip index", "pip folder"]
SLOTS += ["UV_INDEX", "uv.toml", "uv folder"]
# A private place and a mirror, where users put them. Between two indexes of uv's own, uv's order holds,
# and uv adds the wheels in its own folder to every place.
PAIRS = [pair for pair in itertools.permutations(SLOTS, 2) if pair != ("uv.toml", "UV_INDEX")]
PAIRS = [(ours, mirror) for ours, mirror in PAIRS if mirror != "uv folder"]
ARRANGEMENTS = random.Random(0).sample(list(itertools.product(PAIRS, ["1.0", "9.0"], [True, False])), 20)


def arrange(stack, monkeypatch, places):
    """Serve each slot's wheels, and name the place as that slot says. Returns the lines for a file."""
    lines = []
    for slot in filter(places.__contains__, SLOTS):
        if "folder" in slot:
            address = Path(slot.replace(" ", "-")).absolute()
            address.mkdir()
            for name, content in places[slot]:
                (address / name).write_bytes(content)
        else:
            server = stack.enter_context(toy.Index(dict(places[slot])))
            server.lists_hashes, address = True, server.url
        if "file" in slot:
            lines.append(f"{'--find-links' if 'folder' in slot else '--extra-index-url'} {address}")
        elif slot == "uv.toml":
            Path("config/uv").mkdir(parents=True)
            Path("config/uv/uv.toml").write_text(f'[[index]]\nurl = "{address}"\n')
            monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("config").absolute()))
        else:
            variables = {
                "pip index": "PIP_EXTRA_INDEX_URL",
                "pip folder": "PIP_FIND_LINKS",
                "uv folder": "UV_FIND_LINKS",
            }
            monkeypatch.setenv(variables.get(slot, slot), str(address))
    return "\n".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "version", "fits"), ARRANGEMENTS, ids=str)
def test_no_mirror_hides_a_private_package_wherever_each_is_named(index, monkeypatch, slots, version, fits):
    ours, mirror = slots
    stranger = wheel("stranger", version)
    index.files.update([stranger])
    index.lists_hashes = True
    create("env", verify=False)
    with contextlib.ExitStack() as stack:
        places = {ours: [wheel("ours", needs=[] if fits else ["numpy<2"])], mirror: [stranger]}
        source = arrange(stack, monkeypatch, places)
        if fits:
            add_from(source, "acme")
            rebuild()
            assert (who("env"), "\nacme @ " in export(env="env").text) == ("ours", True)
        else:
            with pytest.raises(NoStackError):
                add_from(source, "acme")


@pytest.mark.slow
@pytest.mark.parametrize("named_in", ["pip", "file", "both in a file"])
def test_the_public_index_as_an_extra_comes_after_a_private_main_one(index, monkeypatch, named_in):
    index.files.update([wheel("ours"), wheel("ours", name="misfit", needs=["numpy<2"])])
    strangers = [wheel("stranger", "9.0"), wheel("stranger", "9.0", "misfit"), wheel("public", name="other")]
    create("env", verify=False)
    with toy.Index(toy.WHEELS | dict(strangers)) as public:
        index.lists_hashes = public.lists_hashes = True
        monkeypatch.setattr(addresses, "is_public_index", lambda address: address.startswith(public.url))
        source = "" if named_in == "pip" else f"--extra-index-url {public.url}"
        if named_in == "pip":
            monkeypatch.setenv("PIP_EXTRA_INDEX_URL", public.url)
        elif named_in == "both in a file":
            monkeypatch.setenv("UV_DEFAULT_INDEX", public.url)
            source += f"\n--index-url {index.url}"
        assert add_from(source, "acme\nother\ntoy").changes == ("acme 1.0", "other 1.0", "toy 1.0")
        with pytest.raises(NoStackError, match="has misfit, so"):
            add_from(source, "misfit")
        rebuild()
        text = export(env="env").text
    assert who("env") == "ours"
    assert (f"\nacme @ {index.url.removesuffix('/simple')}" in text, "\ntoy==1.0" in text) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.7", "1.0", "1.0+corp", "9.0"])
@pytest.mark.parametrize("why", ["numpy<2", "platform"])
def test_a_private_package_that_does_not_fit_does_not_give_way_to_a_strangers(index, publish, version, why):
    index.files.update([wheel("stranger"), wheel("stranger", "9.0")])
    ours = (
        wheels.build("acme", version, {}, "win32")
        if why == "platform"
        else wheel("ours", version, needs=[why])
    )
    create("env", verify=False)
    with pytest.raises(NoStackError, match=f"(?s)has acme, so .*{why}"):
        add_from(publish(ours), "acme")


@pytest.mark.slow
@pytest.mark.parametrize("line", ["acme", "acme>=2"])
def test_a_cache_of_public_wheels_neither_holds_a_package_back_nor_owns_it(index, publish, line):
    cached = [wheel("public", needs=["outdated"]), wheel("public", name="outdated")]
    cached.append(wheel("public", name="part"))
    index.files.update([*cached, wheel("public", "2.0", needs=["part"]), wheel("stranger", "9.0", "secret")])
    create("env", verify=False)
    changes = add_from(publish(*cached, wheel("ours", name="secret")), f"{line}\nsecret").changes
    assert changes == ("acme 2.0", "part 1.0", "secret 1.0")
    assert origins.read(Path("env")).origins.keys() == {"secret"}


@pytest.mark.parametrize("line", ["acme", "acme>=2"])
def test_a_cache_beside_uvs_own_extra_index_lets_no_stranger_in(index, private, monkeypatch, line):
    name, content = wheel("public", name="part")
    index.files[name] = content
    index.lists_hashes = private.lists_hashes = True
    Path(name).write_bytes(content)
    create("env", verify=False)
    monkeypatch.setenv("UV_INDEX", private.url)
    if line == "acme":
        assert add_from("--find-links .", "part\nacme").changes == ("acme 1.0", "part 1.0")
        assert who("env") == "ours"
    else:
        with pytest.raises(NoStackError, match="has acme, so"):
            add_from("--find-links .", line)


def test_a_login_that_belongs_to_uvs_own_name_for_an_index_still_applies(private, monkeypatch):
    private.password = toy.PASSWORD
    Path("uv.toml").write_text(f'[[index]]\nname = "corp"\nurl = "{private.url}"\n')
    monkeypatch.setenv("UV_CONFIG_FILE", "uv.toml")
    monkeypatch.setenv("UV_INDEX_CORP_USERNAME", "alice")
    monkeypatch.setenv("UV_INDEX_CORP_PASSWORD", toy.PASSWORD)
    make(f"--extra-index-url {private.url}")
    rebuild()
    assert who("env") == "ours"


def test_an_index_of_uvs_that_refuses_the_login_lets_no_stranger_in(private, monkeypatch):
    create("env", verify=False)
    private.password = toy.PASSWORD
    monkeypatch.setenv("UV_INDEX", private.url_with("expired"))
    with toy.Index({}) as other, pytest.raises(InstallError, match="credentials"):
        add_from(f"--extra-index-url {other.url}", "acme")


@pytest.mark.slow
def test_a_proxy_in_uvs_settings_is_the_main_index_where_that_cannot_be_reached(index, publish, monkeypatch):
    with toy.Index({}) as blocked:
        monkeypatch.setenv("UV_DEFAULT_INDEX", blocked.url)
    monkeypatch.setenv("UV_INDEX", index.url)
    index.files.update([wheel("stranger", "9.0")])
    create("env", packages=["toy"], verify=False)
    add_from(publish(wheel("ours")), "acme")
    assert (who("env"), "\ntoy==1.0" in export(env="env").text) == ("ours", True)


def test_a_login_may_be_longer_than_any_path(private, monkeypatch):
    private.password = "x" * 5000
    monkeypatch.setenv("UV_INDEX", private.url_with(private.password))
    create("env", packages=["acme"], verify=False)
    assert who("env") == "ours"


def test_the_main_index_never_hears_of_a_package_from_a_private_index_of_uvs(index, private, monkeypatch):
    monkeypatch.setenv("UV_INDEX", private.url)
    create("env", packages=["acme"], verify=False)
    assert "\nacme @ " in export(env="env").text
    assert not [path for path in index.asked if "acme" in path]


def test_a_mirror_in_uvs_settings_does_not_beat_a_files_own_main_index(index, private, monkeypatch):
    create("env", verify=False)
    with contextlib.ExitStack() as stack:
        arrange(stack, monkeypatch, {"uv.toml": index.files.items()})
        add_from(f"--index-url {private.url}", "acme")
    assert who("env") == "ours"


def test_uvs_own_folder_may_hold_private_packages_and_copies_of_public_ones(index, monkeypatch):
    copies = [wheel("public", name="part"), wheel("public", name="old")]
    index.files.update([*copies, wheel("public", "2.0", "old"), wheel("stranger", "9.0")])
    index.lists_hashes = True
    with contextlib.ExitStack() as stack:
        arrange(stack, monkeypatch, {"uv folder": [*copies, wheel("ours")]})
    create("env", packages=["acme", "old", "part"], verify=False)
    assert (who("env"), versions("env")["old"]) == ("ours", "2.0")
    assert origins.read(Path("env")).origins.keys() == {"acme"}


def test_a_folder_stays_private_when_uvs_settings_name_it_too(index, monkeypatch):
    index.files.update([wheel("stranger", "9.0")])
    create("env", verify=False)
    Path("config/wheels").mkdir(parents=True)
    Path("config/wheels", wheel("ours")[0]).write_bytes(wheel("ours")[1])
    Path("config/uv.toml").write_text('find-links = ["wheels"]')
    monkeypatch.setenv("UV_CONFIG_FILE", "config/uv.toml")
    add_from("--find-links config/wheels", "acme")
    assert who("env") == "ours"


@pytest.mark.slow
@pytest.mark.parametrize("has_namesake", [True, False])
def test_an_index_in_uvs_settings_is_an_origin_and_a_mirror_there_is_exported_as_public(
    index, monkeypatch, has_namesake
):
    public = wheel("public", name="part")
    index.files.update([public, wheel("stranger")] if has_namesake else [public])
    index.lists_hashes = True
    with contextlib.ExitStack() as stack:
        arrange(stack, monkeypatch, {"uv.toml": [wheel("ours", needs=["part"]), public, *toy.WHEELS.items()]})
        create("env", packages=["acme"], verify=False)
        assert origins.read(Path("env")).origins.keys() == {"acme"}
        text = export(env="env").text
        monkeypatch.delenv("XDG_CONFIG_HOME")
        rebuild()
    assert ("\nacme @ " in text, "\npart==1.0" in text, who("env")) == (True, True, "ours")


def test_a_private_package_moves_with_its_needs_and_finds_new_ones_at_its_origin(index, publish):
    index.files.update([wheel("stranger", "9.0", name) for name in ("acme", "part", "fresh")])
    create("env", verify=False)
    add_from(publish(wheel("ours", needs=["part==1.0"]), wheel("ours", name="part")), "acme")
    publish(wheel("ours", "2.0", needs=["part>=2", "fresh"]))
    publish(wheel("ours", "2.0", "part"), wheel("ours", name="fresh"))
    assert add("env", ["acme>=2"], verify=False).changes == (
        "acme 1.0 -> 2.0",
        "fresh 1.0",
        "part 1.0 -> 2.0",
    )
    assert [who("env", name) for name in ("acme", "part", "fresh")] == ["ours"] * 3


def test_an_export_seeks_another_platforms_need_at_the_private_packages_origin(index, publish):
    index.files.update([wheel("stranger", "9.0", "part")])
    create("env", verify=False)
    elsewhere = f"part; sys_platform == '{'linux' if HERE.macos else 'darwin'}'"
    add_from(publish(wheel("ours", needs=[elsewhere]), wheel("ours", name="part")), "acme")
    text = export(env="env").text
    assert re.search(r"(?m)^part @ \S+/part-1\.0-py3-none-any\.whl ; sys_platform", text)
    assert "part==" not in text


def test_a_public_package_stays_public_when_an_extra_index_gains_its_name(index, monkeypatch):
    index.files.update([wheel("public")])
    create("env", packages=["acme"], verify=False)
    with toy.Index(dict([wheel("other")])) as extra:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", extra.url)
        rebuild()
    assert who("env") == "public"


def test_a_rebuild_does_not_undo_a_reinstall_by_hand(private):
    make(f"--extra-index-url {private.url}")
    name, content = wheel("patched")
    with toy.Index({name: content}) as other:
        uv("pip", "install", "--python", "./env", "--reinstall", "--default-index", other.url, "acme")
    with pytest.raises(NoStackError, match="acme"):
        rebuild()
    assert who("env") == "patched"


def test_an_export_never_falls_back_on_a_bare_name_that_may_be_private(private, monkeypatch):
    create("env", verify=False)
    with toy.Index(dict([wheel("lost", name="orphan")])) as other:
        uv("pip", "install", "--python", "./env", "--default-index", other.url, "orphan")
    uv("pip", "install", "--python", "./env", "--default-index", private.url, "acme")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private.url)
    assert "\nacme @ " in export(env="env").text

    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", other.url)  # which has stopped
    with pytest.raises(InstallError):
        export("out.txt", env="env")
    assert not Path("out.txt").exists()


def test_a_held_package_that_was_moved_costs_an_export_no_platform(index):
    create("env", verify=False)
    uv("pip", "install", "--python", "./env", "numpy==1.26.4")
    assert {"apple-silicon", "intel", "linux", "linux-arm"} <= export(env="env").devices.keys()


def test_a_package_that_pips_extra_index_only_mirrors_is_exported_as_public(private, index, monkeypatch):
    name = toy.wheel("toy", "1.0")[0]
    folder = Path("mirror")
    folder.mkdir()
    (folder / name).write_bytes(index.files[name])
    index.lists_hashes = True
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder.absolute()))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private.url)
    create("env", packages=["toy", "acme==1.0"], verify=False)
    text = export(env="env").text
    assert ("\ntoy==1.0" in text, f"acme @ {private.url.removesuffix('/simple')}" in text) == (True, True)


def test_an_export_keeps_markers_and_public_addresses_and_leaves_no_package_out(index, cwd):
    address = f"{index.url.removesuffix('/simple')}/My-Team/pre_releases/{toy.wheel('plot', '1.0')[0]}"
    here = "darwin" if HERE.macos else "linux"
    create("env", packages=[f"plot @ {address}", f"toy; sys_platform == '{here}'"], verify=False)
    Path(f"env/lib/python{toy.PYTHON}/site-packages/mine.egg-link").write_text(f"{cwd / 'mine'}\n.")
    lines = cli("export", "env").stdout.splitlines()
    assert {f"plot @ {address}", f"toy==1.0 ; sys_platform == '{here}'", "-e ./mine"} <= set(lines)


@pytest.mark.parametrize(
    ("address", "written"),
    [
        ("https://u:p/w@h/simple", "https://h/simple"),
        (f"https://{TOKEN}@h/simple", "https://h/simple"),
        ("https://h/sesame/team/simple/", "https://h/${TFMETAL_SECRET}/simple/"),
        ("https://h/t/sesame/", "https://h/${TFMETAL_SECRET}/"),
        ("https://h/sesame/links.html", "https://h/${TFMETAL_SECRET}/links.html"),
        ("https://h/${NAME}/team/simple", None),
        (f"https://h/{TOKEN}/team/x.whl", "https://h/${TFMETAL_SECRET}/team/x.whl"),
        ("https://h/x.whl?k=sesame&sesame", "https://h/x.whl?k=${TFMETAL_SECRET}&${TFMETAL_SECRET}"),
        ("https://h/plainword/x.whl", "https://h/${MY_KEY}/x.whl"),
        (
            "https://h/x.whl?raw=true&token=abc#sha256=00",
            "https://h/x.whl?raw=true&token=${TFMETAL_SECRET}#sha256=00",
        ),
        ("git+ssh://git@h/team/acme.git@0f8fad5bd9cb469f", None),
        ("https://h/api/pypi/pypi-local/simple/", None),
        ("https://h/whl/cu121/en_core_web_sm/v2.1.0/torch-2.1.0%2Bcu121-cp311-cp311-linux_x86_64.whl", None),
        (f"https://h/packages/ab/cd/{'0f8fad' * 10}/x.whl", None),
        ("file:///Users/Zx9Token77/x.whl", None),
    ],
)
def test_an_address_as_it_is_written_to_a_file(monkeypatch, address, written):
    monkeypatch.setenv("MY_KEY", "plainword")
    found = addresses.without_secrets(address)
    assert re.sub(r"SECRET_\w+", "SECRET", found) == (written or address)
    assert addresses.without_secrets(found) == found
    assert addresses.is_same(found, address)


@pytest.mark.parametrize("file", ["https://h/sesame/team/files/x.whl", "https://cdn/files/sesame/x.whl"])
def test_a_files_address_does_not_give_its_index_away(file):
    assert "sesame" not in addresses.without_secrets(file, ["https://h/sesame/team/simple"])


@pytest.mark.parametrize(
    "typed", ["https://h/${WORD}/x.whl", "https://u:p@h/a-${WORD}/x.whl", "${SITE}/x.whl"]
)
def test_what_came_from_a_variable_is_not_written(monkeypatch, typed):
    monkeypatch.setenv("WORD", "sesame")
    monkeypatch.setenv("SITE", "https://other/sesame")
    assert "sesame" not in addresses.clean(addresses.expand(f"x @ {typed}"))


def test_two_indexes_on_one_server_stay_apart():
    ours = addresses.without_secrets("https://h/ours/simple")
    assert not addresses.is_same(ours, "https://h/theirs/simple")
    assert addresses.is_same("https://h/${TFMETAL_SECRET}/ours/simple", f"https://h/{TOKEN}/ours/simple")
