"""The body of a PUT, merged into what a run has declared so far."""

import json
from typing import Any

from stepwatch.contract import limits
from stepwatch.contract.config import SECTIONS, RunConfig
from stepwatch.contract.errors import Invalid, TooLarge
from stepwatch.contract.limits import check_text
from stepwatch.contract.scalars import spell_number
from stepwatch.intake.body import TOO_DEEP, check_list, check_object, optional

_FIELDS = ("name", "project", "tags", "notes", "params", *SECTIONS)
# What GET adds. Ignored, so that a run that was read can be sent back.
_DERIVED = (
    *("id", "status", "created_at", "updated_at", "last_seen", "attempts"),
    *("metrics", "loss_metric", "declared", "version", "summary"),
)


def parse_settings(body: Any) -> dict[str, Any]:
    """The fields of a PUT, checked as far as they can be without the stored ones."""
    given = {key: value for key, value in check_object("A run", body).items() if key not in _DERIVED}
    check_object("A run", given, _FIELDS)
    _check_size(given)
    return _strict(given, "", 1)


def merge_settings(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Objects merge, lists replace and null resets. The result holds only fields that were really sent."""
    merged = _merged(stored, given)
    for label in ("name", "project"):
        optional(merged, label, check_text)
    optional(merged, "notes", lambda field, text: check_text(field, text, limits.MAX_TEXT_LENGTH))
    optional(merged, "params", check_object)
    if "tags" in merged:
        if len(check_list("tags", merged["tags"])) > limits.MAX_TAGS:
            raise Invalid(f"tags has more than {limits.MAX_TAGS} entries.")
        merged["tags"] = list(dict.fromkeys(check_text("Each of tags", tag) for tag in merged["tags"]))
    RunConfig.parse(merged)
    merged.get("distributed", {}).pop("rank", None)
    _check_size(merged)
    return merged


def _check_size(settings: dict[str, Any]) -> None:
    try:
        size = len(json.dumps(settings))
    except RecursionError:
        raise Invalid(TOO_DEEP) from None
    if size > limits.MAX_CONFIG_BYTES:
        raise TooLarge(f"A run's params and notes may take {limits.MAX_CONFIG_BYTES // 2**20} MiB in all.")


def _merged(stored: Any, given: dict[str, Any]) -> dict[str, Any]:
    result = dict(stored) if isinstance(stored, dict) else {}
    for key, value in given.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = _merged(result.get(key), value) if isinstance(value, dict) else value
    return result


def _strict(value: Any, field: str, depth: int) -> Any:
    """The value as strict JSON that any database and browser can hold."""
    if isinstance(value, dict | list) and depth > limits.MAX_JSON_DEPTH:
        raise Invalid(TOO_DEEP)
    if isinstance(value, list):
        return [_strict(item, field, depth + 1) for item in value]
    if isinstance(value, dict):
        return {
            check_text(f"A key of {field}", key, 1000): _strict(item, f"{field}.{key}".lstrip("."), depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, str):
        return check_text(field, value, limits.MAX_CONFIG_BYTES)
    return spell_number(value) if isinstance(value, float) else value
