"""The keys of a cluster's settings, and what each may hold."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Literal, TypeVar

from dask.utils import parse_bytes
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from graphmgpu.plan._machine import DEFAULT_SHARE

DEFAULT_DASHBOARD = "127.0.0.1:8787"
_SMALLEST_AMOUNT = 1000


class ConfigError(ValueError):
    """Cluster settings that cannot be used. The message names the key and the remedy."""


@dataclass(frozen=True)
class Amount:
    """Memory for one worker: a size, or a share of a whole that several workers divide."""

    size: int | None = None
    share: float = 1.0

    def of(self, whole: int, workers: int) -> int:
        return self.size or int(self.share * whole / workers)


def _amount(value: object) -> Amount:
    remedy = f"write a size such as '6 GiB' or a share such as '90%', not {value!r}"
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(remedy)
    text = " ".join(str(value).split())
    try:
        if text.endswith("%") or (isinstance(value, float) and value <= 1):
            share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
            if 0 < share <= 1:
                return Amount(share=share)
        # A bare 6 is far more likely to mean gigabytes than bytes.
        elif text[:1].isdigit() and (size := parse_bytes(text)) >= _SMALLEST_AMOUNT:
            return Amount(size=size)
    except (ValueError, OverflowError):
        pass
    raise ValueError(remedy)


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"write a number, not {value}")
    return value


def _devices(value: object) -> tuple[str, ...] | None:
    if value == "all":
        return None
    entries = value if isinstance(value, list | tuple | range) else str(value).split(",")
    devices = tuple(str(entry).strip() for entry in entries)
    if not devices:
        raise ValueError("the list is empty; name a device, or leave the key out to use them all")
    for device in devices:
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-\S+", device):
            raise ValueError(f"{device!r} is no device; write an index, a 'GPU-' or a 'MIG-' id")
    return devices


def _peer_access(value: object) -> bool:
    # YAML reads a bare `off` as false.
    if isinstance(value, bool):
        return value
    if _lower_case(value) not in ("auto", "off"):
        raise ValueError(f"write auto or off, not {value!r}")
    return _lower_case(value) == "auto"


def _dashboard(value: object) -> str | None:
    if isinstance(value, bool) or value in ("on", "off"):
        return DEFAULT_DASHBOARD if value in (True, "on") else None
    host, _, port = str(value).strip().rpartition(":")
    if not (port.isdecimal() and int(port) < 2**16):
        raise ValueError(f"write an address such as {DEFAULT_DASHBOARD}, or off; not {value!r}")
    host = "127.0.0.1" if host in ("", "localhost") else host
    try:
        if ipaddress.IPv4Address(host).is_loopback:
            return f"{host}:{int(port)}"
    except ValueError:
        pass
    raise ValueError(f"{host} is not an IPv4 loopback address; use 127.0.0.1 and an SSH tunnel")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Memory(Section):
    device: Annotated[Amount, PlainValidator(_amount)] = Amount(share=DEFAULT_SHARE)
    host: Annotated[Amount, PlainValidator(_amount)] = Amount(share=0.5)


class Settings(Section):
    backend: Annotated[Literal["auto", "cuda", "cpu"], BeforeValidator(_lower_case)] = "auto"
    devices: Annotated[tuple[str, ...] | None, PlainValidator(_devices)] = None
    workers: Annotated[int, Field(ge=1), BeforeValidator(not_a_flag)] | None = None
    memory: Memory = Memory()
    peer_access: Annotated[bool, PlainValidator(_peer_access)] = True
    protocol: Annotated[Literal["tcp", "ucx"], BeforeValidator(_lower_case)] = "tcp"
    trusted_network: bool = False
    dashboard: Annotated[str | None, PlainValidator(_dashboard)] = DEFAULT_DASHBOARD


S = TypeVar("S", bound=Settings)


def _keys(model: type[BaseModel]) -> list[str]:
    keys = list(model.model_fields)
    for name, field in model.model_fields.items():
        if isinstance(field.default, Section):
            keys += [f"{name}.{key}" for key in _keys(type(field.default))]
    return keys


def validate(values: Mapping[Any, Any], origin: str, model: type[S]) -> S:
    keys = _keys(model)
    try:
        settings = model.model_validate(_without_blanks(values, keys))
    except ValidationError as error:
        problems = (_explain(problem, keys) for problem in error.errors())
        raise ConfigError(f"{origin}: {'; '.join(problems)}") from None
    if settings.protocol == "ucx" and not settings.trusted_network:
        raise ConfigError(
            f"{origin}: protocol: ucx listens on every interface without encryption, and whoever "
            "reaches it can run code; add 'trusted_network: true' if that is safe here"
        )
    return settings


def _without_blanks(values: Mapping[Any, Any], keys: list[str], prefix: str = "") -> dict[Any, Any]:
    """A known key with no value is one that was left out."""
    return {
        key: _without_blanks(value, keys, f"{key}.") if isinstance(value, Mapping) else value
        for key, value in values.items()
        if value is not None or f"{prefix}{key}" not in keys
    }


def _explain(problem: Mapping[str, Any], keys: list[str]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        if key == "hardware":
            return "hardware describes a machine for gm.explain; to start workers, leave it out"
        nearest = get_close_matches(key.lower(), keys, n=1, cutoff=0)[0]
        return f"unknown key {key!r}; the nearest is {nearest!r}"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    if problem["type"] == "model_type":
        example = "{device: 6 GiB, host: 50%}" if key == "memory" else "{bus: 50 GB/s}"
        return f"{key}: write its keys, as in {example}, not {problem['input']!r}"
    return f"{key}: {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}"
