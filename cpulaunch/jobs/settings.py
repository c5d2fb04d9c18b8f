"""Everything about a launch that is not placement. Most fields are the option of the same name."""

from enum import Enum, auto
from typing import NamedTuple

from cpulaunch.core.http_request import HttpRequest
from cpulaunch.core.model import Address
from cpulaunch.core.supervision import Policy
from cpulaunch.jobs import protocols

BACKENDS = ("numactl", "taskset", "syscall")
CONFINEMENTS = ("off", "watch", "fence")
ALLOCATORS = ("auto", "default", "keep", "tcmalloc", "jemalloc")
BALANCES = ("connections", "requests", "clients")
PROTOCOLS = tuple(protocols.PROTOCOLS)
MATMULS = ("auto", "default", "onednn")
HUGE_PAGES = ("auto", "off")
OMP_RUNTIMES = ("auto", "default", "intel")


class Source(Enum):
    """What shows that a worker serves."""

    HEALTH = auto()
    NOTIFY = auto()
    TIME = auto()
    REQUEST = auto()  # `--request` alone. Beside another source it is a second condition.
    PORT = auto()


class Program(NamedTuple):
    """What the workers run."""

    command: tuple[str, ...] = ()
    module: bool = False
    no_python: bool = False
    python: str | None = None
    expand: bool = False
    preload: bool = False
    preload_module: tuple[str, ...] = ()


class Pinning(NamedTuple):
    """How workers get onto their CPUs, and stay there."""

    backend: str = "auto"
    disabled_backends: tuple[str, ...] = ()
    confine: str | None = None
    no_outer_launcher: bool = False


class Environment(NamedTuple):
    """The workers' variables, and the libraries that those load."""

    env: tuple[tuple[str, str], ...] = ()
    reload_env: tuple[tuple[str, str], ...] = ()  # the end of `env`, which reloads have added
    keep_env: bool = False
    no_python_hook: bool = False
    hide_other_cpus: bool = False
    mirror: tuple[str, ...] = ()
    memory_allocator: str = "auto"
    keep_memory: bool = False  # jemalloc never returns memory to the kernel
    omp_runtime: str = "auto"
    matmul: str = "auto"
    huge_pages: str = "auto"
    option_variables: tuple[str, ...] = ()  # the CPULAUNCH_* variables that were read


class Serving(NamedTuple):
    """The workers' ports, and the launcher's own."""

    base_port: int | None = None
    listen: Address | None = None
    health: str | None = None
    health_timeout: float = 30.0
    request: HttpRequest | None = None
    notify: bool = False
    metrics: Address | None = None
    balance: str = "connections"
    concurrency: int = 1
    protocol: str = "http"
    worker_metrics: str | None = None
    has_private_ports: bool = False  # `{port}` under --listen: each worker binds one by itself

    @property
    def balances_requests(self) -> bool:
        return self.balance == "requests"

    @property
    def haproxy_is_for(self) -> str | None:
        """Name what needs HAProxy, if anything does."""
        if self.has_private_ports:
            return "{port} under --listen"
        if self.listen and protocols.PROTOCOLS[self.protocol].needs_haproxy:
            return f"--protocol {self.protocol}"
        return "--balance requests" if self.balances_requests else None

    @property
    def lent_address(self) -> Address | None:
        """That of --listen, if each worker is given a socket for it."""
        return None if self.has_private_ports else self.listen

    @property
    def names_a_port(self) -> bool:
        return bool(self.listen or self.base_port)


class Logging(NamedTuple):
    """What is printed, and where."""

    prefix: bool = False
    log_dir: str | None = None
    direct_output: bool = False
    log_file_prefix: str = "worker"
    log_format: str = "text"
    quiet: bool = False
    verbose: bool = False

    @property
    def captures_output(self) -> bool:
        return self.prefix or self.log_dir is not None


class MapFiles(NamedTuple):
    """What `map` reads and writes. None stands for the standard input or output."""

    input: str | None = None
    output: str | None = None
    resume: bool = False


class Settings(NamedTuple):
    """How the workers are started and supervised."""

    program: Program = Program()
    pinning: Pinning = Pinning()
    environment: Environment = Environment()
    serving: Serving = Serving()
    logging: Logging = Logging()
    policy: Policy = Policy()
    plain: bool = False
    sysroot: str | None = None
    map: MapFiles | None = None

    @property
    def lends_sockets(self) -> bool:
        """Whether the worker hook asks the launcher for the port that a server binds."""
        return not self.environment.no_python_hook and bool(self.serving.listen or not self.plain)

    @property
    def readiness_source(self) -> Source:
        if self.serving.health:
            return Source.HEALTH
        if self.serving.notify:
            return Source.NOTIFY
        if self.serving.request and self.policy.ready_after is None:
            return Source.REQUEST
        return Source.TIME if self.policy.ready_after is not None or not self.policy.ready_timeout else Source.PORT

    @property
    def waits_for_loading(self) -> bool:
        """Whether a worker serves only once it shows that it has loaded, rather than by the clock."""
        return self.readiness_source is not Source.TIME or self.serving.request is not None

    @property
    def descriptors_per_worker(self) -> int:
        """How many files the launcher keeps open for each worker."""
        serving, logging = self.serving, self.logging
        for_output = 2 * logging.captures_output + (logging.log_dir is not None)
        for_checks = bool(serving.health or serving.worker_metrics) + bool(serving.request) + serving.notify
        for_lines = 10 * bool(self.map)  # four ends of pipes, and the files of three spools
        return for_output + 2 * bool(serving.listen) + for_checks + for_lines

    @property
    def needs_supervisor(self) -> bool:
        """Whether even a single worker needs the launcher to stay."""
        return (
            self.policy.supervise
            or self.map is not None
            or self.policy.restart != "no"
            or self.policy.max_memory is not None
            or self.policy.ready_after is not None
            or self.readiness_source not in (Source.PORT, Source.TIME)
            or self.serving.metrics is not None
            or self.logging.captures_output
            or self.serving.listen is not None
            or self.pinning.confine == "watch"
        )
