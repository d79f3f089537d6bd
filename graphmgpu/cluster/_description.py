"""A cluster that is only described: its settings, and how fast its hardware is."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import ceil
from typing import Annotated

import yaml
from dask.utils import parse_bytes
from pydantic import BeforeValidator, Field, PlainValidator

from graphmgpu.backends._discovery import Gpu
from graphmgpu.cluster._reading import Config, read_values
from graphmgpu.cluster._roster import cpu_roster, gpu_roster
from graphmgpu.cluster._settings import ConfigError, Section, Settings
from graphmgpu.cluster._validation import blaming, validate
from graphmgpu.cluster._values import not_a_flag
from graphmgpu.program._hardware import Hardware, Rates, Scheduling, WorkerRates
from graphmgpu.program._machine import GPU_LANES, Machine

_MOST_WORKERS = 4096


def _quantity(unit: str, example: str) -> PlainValidator:
    def parse(value: object) -> float:
        pattern = rf"(\d+\.?\d*(?:e[+-]?\d+)?)\s*(|k|[kmgtp]i?)(?:{unit})"
        if found := re.fullmatch(pattern, str(value).strip(), re.IGNORECASE):
            # Gb/s are bits, and reading them as bytes would be wrong by a factor of eight.
            bits = str(value).strip().endswith(("b/s", "bps")) and not str(value).islower()
            number = float(found[1]) * parse_bytes(f"1{found[2]}B") / (8 if bits else 1)
            if 0 < number < float("inf"):
                return number
        raise ValueError(f"write a number with its unit, such as '{example}', not {value!r}")

    return PlainValidator(parse)


_Size = Annotated[float | None, _quantity("B", "80 GB")]
_Flops = Annotated[float | None, _quantity("FLOP/s|FLOPS", "52 TFLOP/s")]
_Bandwidth = Annotated[float | None, _quantity("B/s|Bps", "50 GB/s")]
_Count = Annotated[int, Field(ge=1, le=_MOST_WORKERS), BeforeValidator(not_a_flag)]


class _HardwareSection(Section):
    hosts: _Count = 1
    host_memory: _Size = None
    device_memory: _Size = None
    float64: _Flops = None
    float32: _Flops = None
    int8: Annotated[float | None, _quantity("OP/s|OPS", "1200 TOP/s")] = None
    conversion: Annotated[float | None, _quantity("/s", "200 G/s")] = None
    memory_rate: _Bandwidth = None
    bus: _Bandwidth = None
    peer: _Bandwidth = None
    network: _Bandwidth = None
    scheduler: Annotated[float | None, _quantity("tasks/s|/s", "1500 tasks/s")] = None


class _Description(Settings):
    hardware: _HardwareSection = _HardwareSection()


#: For keys that are left out: an H100 on PCIe 5 with no peer access, and a core of a server.
_GPU_RATES, _CPU_RATES = Rates(52e12, 52e12, 2.5e12, 50e9), Rates(40e9, 80e9, 10e9, 5e9)
_GPU_MEMORY, _HOST_MEMORY_EACH, _NETWORK = 80 * 2**30, 128 * 2**30, 1e9


def described(config: Config, **overrides: object) -> Hardware:
    values, origin, folder = read_values(config)
    with blaming(origin):
        if not values and not isinstance(config, Mapping):
            raise ConfigError("describes nothing; write at least 'workers: 1'")
        return _hardware(validate({**values, **overrides}, _Description, folder))


def _hardware(settings: _Description) -> Hardware:
    given, cuda = settings.hardware, settings.backend != "cpu"
    each = len(settings.devices or ())  # GPUs of a host
    workers = settings.workers or given.hosts * (each or 1)
    if workers % given.hosts or workers > _MOST_WORKERS:
        raise ConfigError(
            "workers counts those of all hosts; make it a multiple of "
            f"hardware.hosts, {given.hosts}, and at most {_MOST_WORKERS}"
        )
    per_host = workers // given.hosts
    one_host = settings.model_copy(update={"workers": per_host})
    host_memory = int(given.host_memory or per_host * _HOST_MEMORY_EACH)
    memory = int(given.device_memory or _GPU_MEMORY)
    gpus = [Gpu(str(at), str(at), "described", memory) for at in range(each or per_host)]
    roster = (
        gpu_roster(one_host, host_memory, gpus) if cuda else cpu_roster(one_host, host_memory, 1)
    )

    stated = (
        given.float64,
        given.float32,
        given.memory_rate,
        given.bus,
        given.int8,
        given.conversion,
    )
    usual = _GPU_RATES if cuda else _CPU_RATES
    rates = Rates(*(own or default for own, default in zip(stated, usual, strict=True)))
    processors = len(gpus) if cuda else per_host
    rated = tuple(
        WorkerRates(
            str(rank),
            rank // per_host,
            rank // per_host * processors + rank % per_host % processors,
            rates,
        )
        for rank in range(workers)
    )
    budgets = tuple(spec.budget for spec in roster) * given.hosts
    lanes = GPU_LANES if cuda else 1
    hosts = tuple(worker.host for worker in rated) if given.hosts > 1 else ()
    machine = Machine(
        workers, cuda, min(budgets), roster[0].host_limit, lanes, budgets, (), cuda, hosts
    )
    machine = replace(machine, arithmetic=settings.arithmetic)
    # Without peer access, a tile goes down one bus and then up another.
    peer = (settings.peer_access and given.peer) or rates.bus / 2
    scheduling = Scheduling(1 / given.scheduler) if given.scheduler else Scheduling()
    return Hardware(machine, rated, peer, given.network or _NETWORK, scheduling)


def description_of(hardware: Hardware) -> str:
    """As YAML. A description has one kind of worker, for which the slowest rates stand."""
    machine, workers = hardware.machine, hardware.workers
    rates = Rates(*map(min, zip(*(worker.rates for worker in workers), strict=True)))
    hosts, processors = ({getattr(w, of) for w in workers} for of in ("host", "processor"))
    sharing = ceil(len(workers) / len(processors))
    per_host = ceil(len(workers) / len(hosts))
    bandwidths = {"memory_rate": rates.memory, "bus": rates.bus}
    bandwidths |= {"peer": hardware.peer, "network": hardware.network}
    section = {
        "hosts": len(hosts),
        "host_memory": f"{per_host * machine.host_limit} B",
        **({"device_memory": f"{sharing * machine.budget} B"} if machine.cuda else {}),
        "float64": f"{rates.double / 1e12:.4g} TFLOP/s",
        "float32": f"{rates.single / 1e12:.4g} TFLOP/s",
        **({"int8": f"{rates.int8 / 1e12:.4g} TOP/s"} if rates.int8 else {}),
        **({"conversion": f"{rates.conversion / 1e9:.4g} G/s"} if rates.conversion else {}),
        **{key: f"{rate / 1e9:.4g} GB/s" for key, rate in bandwidths.items() if rate},
    }
    values = {
        "backend": "cuda" if machine.cuda else "cpu",
        "workers": per_host * len(hosts),
        **({"devices": [*range(ceil(per_host / sharing))]} if sharing > 1 else {}),
        "memory": {"device": f"{machine.budget} B", "host": f"{machine.host_limit} B"},
        "hardware": section,
    }
    return yaml.safe_dump(values, sort_keys=False)
