"""The keys of a cluster's settings. Their docstrings are what editors show."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from graphmgpu.cluster import _values as a
from graphmgpu.program._dtypes import Arithmetic
from graphmgpu.program._machine import DEFAULT_SHARE


class ConfigError(ValueError):
    """Cluster settings that cannot be used. The message names the key and the remedy.

    Examples
    --------
    >>> try:
    ...     gm.Cluster({"wrokers": 2})
    ... except gm.ConfigError as error:
    ...     print(error)
    cluster settings: unknown key 'wrokers'; the nearest is 'workers'
    """


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Memory(Section):
    device: a.SizeOrShare = a.Amount(share=DEFAULT_SHARE)
    """A worker's budget: a size such as 6 GiB, or a share of what is free. Default: 90%."""
    host: a.SizeOrShare = a.Amount(share=0.5)
    """dask's memory limit for a worker: a size, or a share of the host. Default: 50%."""


class Tls(Section):
    ca: a.File
    """The certificate of the cluster's own CA."""
    cert: a.File
    """A certificate that this CA has signed."""
    key: a.File
    """The private key of that certificate, with no passphrase."""


class Ssh(Section):
    hosts: a.Hosts
    """The first runs the scheduler, and the others workers. Repeat it to give it workers too."""
    user: a.Word | None = None
    """Default: as in ~/.ssh/config."""
    port: a.PortNumber | None = None
    """Default: as in ~/.ssh/config."""
    key: a.File | None = None
    """A private key to log in with. Default: the agent's, or those in ~/.ssh."""
    known_hosts: a.File | None = None
    """Default: ~/.ssh/known_hosts."""
    python: a.OneLine | None = None
    """The hosts' Python. Default: the path of this one."""

    @property
    def worker_hosts(self) -> tuple[str, ...]:
        return self.hosts[1:] or self.hosts


class Slurm(Section):
    nodes: a.Count = 1
    """Each is a job of its own. Default: 1."""
    gpus_per_node: a.Count | None = None
    """Default: 1, or none with 'backend: cpu'."""
    queue: a.Word | None = None
    """The partition."""
    account: a.Word | None = None
    """The account to charge."""
    walltime: a.Walltime = "01:00:00"
    """Default: 01:00:00."""
    cores: a.Count | None = None
    """For each node. Default: 4 for each GPU, or 1 for each CPU worker."""
    memory: a.ByteCount | None = None
    """For each node. Default: the queue's."""
    directives: a.Lines = ()
    """More options for sbatch, such as --constraint=h100."""
    setup: a.Lines = ()
    """Shell commands to run first, such as module load cuda."""
    python: a.OneLine | None = None
    """The nodes' Python. Default: the path of this one."""
    wait: a.Seconds = 3600
    """How long the jobs may take to start. Default: 1 hour."""


class Settings(Section):
    backend: Annotated[Literal["auto", "cuda", "cpu"], BeforeValidator(a.lower_case)] = "auto"
    """cuda never falls back to the CPU; auto, the default, warns when it does."""
    devices: a.Devices = None
    """Indices among a host's visible GPUs, UUIDs or MIG ids. Default: all."""
    workers: a.Count | None = None
    """On each host. Default: one for each device, or 2 on the CPU."""
    memory: Memory = Memory()
    arithmetic: Annotated[Arithmetic, BeforeValidator(a.lower_case)] = "auto"
    """How floats are multiplied: native, emulated, the faster (auto, the default), or normwise."""
    peer_access: a.AutoOrOff = True
    """auto, the default, or off to send tiles between GPUs through host memory."""
    protocol: Annotated[Literal["tcp", "tls", "ucx"], BeforeValidator(a.lower_case)] | None = None
    """Default: the scheduler's; else tls if that key is given; else tcp."""
    host: a.HostName | None = None
    """The address to listen on. Any but loopback, the default, needs tls or trusted_network."""
    port: a.PortNumber | None = None
    """The port of a scheduler that is started. Default: a free one; 8786 for 'cluster up'."""
    trusted_network: bool = False
    """true lets whoever can reach the cluster run code in it, other users of this host too."""
    tls: Tls | None = None
    """Files for mutual TLS, relative to this one. 'graphmgpu cluster certs' makes them."""
    dashboard: a.Dashboard = a.DEFAULT_DASHBOARD
    """An address, or off. Any but loopback needs trusted_network. Default: 127.0.0.1:8787."""
    worker_timeout: a.Seconds = 60
    """How long tasks wait for a worker that is missing, unreachable or paused. Default: 60 s."""
    scheduler: a.SchedulerAddress | None = None
    """A running cluster to join, such as tls://head:8786."""
    ssh: Ssh | None = None
    """Start the cluster on these hosts."""
    slurm: Slurm | None = None
    """Start the workers as SLURM jobs."""

    @property
    def scheme(self) -> str:
        named = self.protocol or (self.scheduler and self.scheduler.protocol)
        return named or ("tls" if self.tls else "tcp")

    @property
    def scheduler_address(self) -> str:
        assert self.scheduler is not None
        return f"{self.scheme}://{self.scheduler.host}:{self.scheduler.port}"
