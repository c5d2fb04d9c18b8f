"""Everything about a launch that is not placement."""

from typing import NamedTuple

from cpulaunch.core.lifecycle import Policy
from cpulaunch.core.model import Address

BACKENDS = ("numactl", "taskset", "syscall")
CONFINEMENTS = ("off", "watch", "fence")
ALLOCATORS = ("auto", "default", "tcmalloc", "jemalloc")
OMP_RUNTIMES = ("auto", "default", "intel")


class Settings(NamedTuple):
    """How the workers are started and supervised. Most fields are the option of the same name."""

    command: tuple[str, ...] = ()
    module: bool = False
    no_python: bool = False
    python: str | None = None
    backend: str = "auto"
    disabled_backends: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    keep_env: bool = False
    plain: bool = False
    expand: bool = False
    base_port: int | None = None
    listen: Address | None = None
    prefix: bool = False
    log_dir: str | None = None
    log_file_prefix: str = "worker"
    supervise: bool = False
    policy: Policy = Policy()
    confine: str | None = None
    no_python_hook: bool = False
    memory_allocator: str = "auto"
    keep_memory: bool = False  # jemalloc never returns memory to the kernel
    omp_runtime: str = "auto"
    no_outer_launcher: bool = False
    sysroot: str | None = None
    quiet: bool = False
    verbose: bool = False
    option_variables: tuple[str, ...] = ()  # the CPULAUNCH_* variables that were read

    @property
    def captures_output(self) -> bool:
        return self.prefix or self.log_dir is not None

    @property
    def lends_sockets(self) -> bool:
        """Whether the worker hook asks the launcher for the port that a server binds."""
        if self.no_python_hook:
            return False
        return self.listen is not None or (self.base_port is None and not self.plain)

    @property
    def needs_supervisor(self) -> bool:
        """Whether even a single worker needs the launcher to stay."""
        chores = self.captures_output or self.listen is not None or self.policy.restart != "no"
        return chores or self.supervise or self.confine == "watch"
