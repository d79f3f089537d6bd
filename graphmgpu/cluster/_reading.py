"""Settings from a YAML file, a mapping or nothing."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from graphmgpu.cluster._settings import ConfigError, Settings, validate

Config = str | os.PathLike[str] | Mapping[str, Any] | None


def read_settings(config: Config) -> tuple[Settings, str]:
    """The settings, and what to call their origin in a message."""
    values, origin = read_values(config)
    return validate(values, origin, Settings), origin


def read_values(config: Config) -> tuple[Mapping[Any, Any], str]:
    if config is None or isinstance(config, Mapping):
        return config or {}, "cluster settings"
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"pass a YAML file's path, a mapping or nothing; not {config!r}")
    origin = os.fspath(config)
    try:
        # Given bytes, PyYAML finds UTF-8 or UTF-16 by the byte order mark.
        values = yaml.load(Path(origin).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"{origin}: cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "a tab; use spaces" if r"'\t'" in str(error.problem) else error.problem
        raise ConfigError(f"{origin}{line}: {problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{origin}: is not YAML text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{origin}: a value cannot be read: {error}") from None
    if not isinstance(values, Mapping | None):
        raise ConfigError(f"{origin}: write one 'key: value' on each line, such as 'workers: 2'")
    return values or {}, origin


class _Loader(yaml.SafeLoader):
    """Refuses what would lose a value silently, or expand without bound."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if self.check_event(yaml.AliasEvent) and isinstance(
            self.anchors.get(event.anchor), yaml.CollectionNode
        ):
            problem = "an alias of a list or mapping; write the values out"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {key.value!r} is repeated; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
