"""From plain values to settings, or to a message that names the key and the remedy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema

from graphmgpu.cluster._rules import broken_rules
from graphmgpu.cluster._settings import ConfigError, Section, Settings

S = TypeVar("S", bound=Settings)

_EXAMPLES = {
    "memory": "{device: 6 GiB, host: 50%}",
    "tls": "{ca: ca.pem, cert: node.pem, key: node.key}",
    "ssh": "{hosts: [head, node1]}",
    "slurm": "{nodes: 4, gpus_per_node: 8}",
    "hardware": "{bus: 50 GB/s}",
}


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Begin the message of a ConfigError with where the settings came from."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from error.__cause__


def validate(values: Mapping[Any, Any], model: type[S], folder: Path = Path()) -> S:
    """Paths are relative to `folder`."""
    keys = _keys(model)
    try:
        settings = model.model_validate(_without_blanks(values, keys), context={"folder": folder})
    except ValidationError as error:
        problems = (_explain(problem, keys) for problem in error.errors())
        raise ConfigError("; ".join(problems)) from None
    if problem := next(broken_rules(settings), None):
        raise ConfigError(problem)
    return settings


def _keys(model: type[Section]) -> list[str]:
    keys = list(model.model_fields)
    for name, field in model.model_fields.items():
        for kind in field.annotation, *get_args(field.annotation):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += [f"{name}.{key}" for key in _keys(kind)]
    return keys


def _without_blanks(values: Mapping[Any, Any], keys: list[str], prefix: str = "") -> dict[Any, Any]:
    """A known key with no value is one that was left out."""
    return {
        key: _without_blanks(value, keys, f"{key}.") if isinstance(value, Mapping) else value
        for key, value in values.items()
        if value is not None or f"{prefix}{key}" not in keys
    }


def _explain(problem: Mapping[str, Any], keys: list[str]) -> str:
    key, example = ".".join(map(str, problem["loc"])), _EXAMPLES.get(problem["loc"][0])
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        if key == "hardware":
            return "hardware describes a machine for gm.explain; to start workers, leave it out"
        misplaced = [known for known in keys if known.endswith(f".{key}")]
        nearest = (misplaced or get_close_matches(key.lower(), keys, n=1, cutoff=0))[0]
        return f"unknown key {key!r}; the nearest is {nearest!r}"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    if problem["type"] == "missing":
        return f"{key} is missing; add it, as in {example}"
    if problem["type"] == "model_type":
        return f"{key}: write its keys, as in {example}, not {problem['input']!r}"
    return f"{key}: {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}"


class _ForEditors(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> dict[str, Any]:
        """Defaults are kept as they are read, not as they are written. A blank stands for one."""
        inner = self.generate_inner(schema["schema"])
        return self.get_flattened_anyof([inner, {"type": "null"}])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema(schema_generator=_ForEditors)
    return schema | {"$schema": _ForEditors.schema_dialect, "title": "graphmgpu cluster settings"}
