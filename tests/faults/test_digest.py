import json

import pytest

from tfmetal_setup.faults import digest
from tfmetal_setup.faults.explain import Log

STEP = b"\r 12/60 - 3ms/step - loss: 0.3012 - mean_absolute_error: 0.1"
METAL = b"Metal device set to: Apple M1\n"
NO_KERNEL = b"\nno supported kernel for GPU devices is available\n"
UNKNOWN = b"""
Traceback (most recent call last):
  File "/Users/me/env/lib/python3.11/site-packages/pandas/frame.py", line 3, in get
KeyError: 'age'
"""


@pytest.fixture(autouse=True)
def _small_segments(monkeypatch):
    monkeypatch.setattr(digest, "_SEGMENT", 50_000)
    monkeypatch.setattr(digest, "_OVERLAP", 5_000)


def digested(data):
    return digest.digest(data[start : start + 7_001] for start in range(0, len(data), 7_001))


def findings(data):
    return [match.finding for match in Log(data).matches()]


@pytest.mark.parametrize("error", [NO_KERNEL, UNKNOWN, b""])
@pytest.mark.parametrize("at", [49_980, 130_000, 399_000])
def test_a_long_log_gives_the_same_findings_from_a_part_of_it(error, at):
    steps = METAL + STEP * 7_000
    log = steps[:at] + error + steps[at:]
    kept = digested(log)
    assert len(kept) < 135_000
    assert findings(kept) == findings(log)
    assert len(findings(log)) == bool(error)


def test_what_is_kept_does_not_grow_with_the_log():
    period = METAL + NO_KERNEL + UNKNOWN + STEP * 20
    assert len(digested(period * 1500)) < 160_000


def test_a_notebook_is_kept_whole_up_to_the_limit(monkeypatch):
    notebook = json.dumps({"cells": [{"cell_type": "code", "source": "x" * 300_000}]}).encode()
    assert digested(notebook) == notebook
    monkeypatch.setattr(digest, "MAX_BYTES", 200_000)
    assert 200_000 < len(digested(notebook)) < 210_000
