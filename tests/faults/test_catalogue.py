import re
import shlex

import pytest

from pages import troubleshooting
from tfmetal_setup.faults import catalogue, finding, load, rules
from tfmetal_setup.faults.explain import known_phrases

FAULTS = pytest.mark.parametrize("fault", catalogue().values(), ids=list(catalogue()))


@FAULTS
def test_advice_is_one_sentence_of_cause_and_a_fix(fault):
    for advice in (fault, *fault.patterns):
        assert advice.severity in {"error", "warning", "info"}
        assert advice.cause.endswith(".")
        assert ". " not in advice.cause
        assert not re.search(r"[{}]", advice.fix.replace("{env}", ""))
        assert not re.search(r"tensorflow[\w-]*[ =<>]+\d", advice.fix), "versions belong in the matrix"


def test_a_rule_uses_only_the_names_that_it_finds():
    for rule in rules():
        groups = re.compile(rule.shows, re.VERBOSE).groupindex
        assert bool(rule.shows) != bool(rule.says)
        known = {"env", "package", *(group.rstrip("0123456789") for group in groups)}
        if rule.found_in or rule.missing_from:
            known.add("meant")
            assert {*rule.found_in, *rule.missing_from} <= set(load("names.toml"))
        assert set(re.findall(r"{(\w+)}", rule.cause + rule.fix)) <= known
        assert rule.cause.endswith(".")
        assert ". " not in rule.cause


def test_every_cause_that_doctor_may_add_is_a_fault():
    patterns = [pattern for fault in catalogue().values() for pattern in fault.patterns]
    for pattern in (*patterns, *rules()):
        assert set(pattern.caused_by) <= set(catalogue()) - {pattern.fault}


@FAULTS
def test_symptoms_come_after_their_cause(fault):
    ids = list(catalogue())
    assert set(fault.symptoms) <= set(ids[ids.index(fault.id) + 1 :])


def test_phrases_are_ascii_with_at_most_one_gap():
    for phrase in known_phrases():
        assert phrase.isascii()
        assert phrase.count(" ... ") <= 1


@pytest.mark.parametrize("env", ["env", "/Users/me/My Project/.venv", "it's; rm $HOME", "{env}"])
def test_the_path_in_a_fix_is_one_shell_word(env):
    command = finding("plugin-mismatch", env=env).fix.split("`")[1]
    assert shlex.split(command) == ["tfmetal-setup", "doctor", env, "--fix"]


@pytest.mark.parametrize(("env", "shown"), [(None, "ENV"), ("~/my env", "~/'my env'"), ("-x", "./-x")])
def test_paths_that_quoting_alone_would_get_wrong(env, shown):
    assert f"doctor {shown} --fix" in finding("plugin-mismatch", env=env).fix


def test_a_detail_joins_the_cause():
    found = finding("numpy-mismatch", detail="NumPy 2.2 is installed.")
    assert found.cause.endswith("or Keras (NumPy 2.2 is installed).")


def test_the_troubleshooting_page_is_current():
    page = troubleshooting.PAGE.read_text(encoding="utf-8")
    assert page == troubleshooting.render(), "run: make docs"
