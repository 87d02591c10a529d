"""A run's settings as flat rows of text."""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from stepwatch.contract.config import SECTIONS, RunConfig


def _text(value: Any) -> str:
    if isinstance(value, float) and float(short := f"{value:g}") == value:
        return short  # 7.8e+09, and the same text for 1.0 as for 1.
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _flat(prefix: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and value:
        for name in sorted(value):
            yield from _flat(f"{prefix}.{name}", value[name])
    else:
        yield prefix, _text(value)


def declared(settings: Mapping[str, Any]) -> dict[str, str]:
    """What the job itself set. MLflow's bookkeeping is no setting."""
    config, rows = RunConfig.parse(settings), {}
    for name in config.declared:
        section, _, field = name.partition(".")
        value = getattr(getattr(config, section), field)
        rows[name] = _moment(value) if name == "plan.deadline" else _text(value)
    for name, value in sorted(settings.get("params", {}).items()):
        if name != "_mlflow":
            rows.update(_flat(f"params.{name}", value))
    return rows


def _moment(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (OverflowError, ValueError):
        return str(seconds)


def by_section(settings: Mapping[str, Any]) -> dict[str, list[tuple[str, str, bool]]]:
    """Each field, its value, and whether that is only a default. A default seed is never shown."""
    config, own = RunConfig.parse(settings), declared(settings)
    sections: dict[str, list[tuple[str, str, bool]]] = {}
    for name, text in own.items():
        section, _, field = name.partition(".")
        sections.setdefault(section, []).append((field, text, False))
    for section in SECTIONS.keys() - {"training"}:
        for field, value in vars(getattr(config, section) or RunConfig().plan).items():
            if value is not None and f"{section}.{field}" not in own:
                sections.setdefault(section, []).append((field, _text(value), True))
    return {name: sections[name] for name in (*SECTIONS, "params") if name in sections}
