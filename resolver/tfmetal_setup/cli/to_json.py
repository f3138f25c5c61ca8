"""The parts of `--json` that several commands share. tests/test_formats.py keeps each released key."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmetal_setup import Diagnosis, Plan, Result, SetupError

Data = dict[str, Any]


def default(value: object) -> Data | str:
    """For `json.dumps`: a dataclass of the API has its fields as keys, and a path or a version is text."""
    if dataclasses.is_dataclass(value):
        return {each.name.removesuffix("_"): getattr(value, each.name) for each in dataclasses.fields(value)}
    return str(value)


def plan(value: Plan) -> Data:
    stack = {"id": value.stack.id, "device": value.device, "python": value.python, "packages": value.packages}
    return {
        "machine": value.machine,
        "stack": stack,
        "reason": value.reason,
        "notes": value.notes,
        "replaced": value.wanted.changes,
        "requested": value.requested,
    }


def result(value: Result | Diagnosis) -> Data:
    return {key: getattr(value, key) for key in ("path", "changes", "checks", "set_aside")}


def error(value: SetupError) -> Data:
    described = {"code": value.code, "message": value.message, "hint": value.hint}
    return {"error": described, "log": value.log, **value.details}
