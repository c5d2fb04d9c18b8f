"""The frozen values that pass between the layers."""

from collections.abc import Mapping
from typing import NamedTuple

from cpulaunch.core.cpuset import CpuSet, NodeSet, RankSet
from cpulaunch.errors import UsageError

MAX_WORKERS = 4096
MAX_PORT = 65535
LARGE_FILE = 4 << 20  # worth a copy on each node
MEMORY_POLICIES = ("preferred", "bind", "local", "interleave", "none")
REMAINDERS = ("spread", "idle")
STRATEGIES = ("close", "scatter")


class Note(NamedTuple):
    """A decision that a user may wonder about. A warning is one that `--strict` refuses."""

    code: str
    message: str
    hint: str = ""
    warning: bool = False

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class Address(NamedTuple):
    """A host and a port, or the path of a Unix socket, which print as `--listen` takes them."""

    host: str
    port: int
    path: str = ""
    is_passed_in: bool = False  # the launcher has it as descriptor 3, as from systemd

    def __str__(self) -> str:
        if self.path:
            return "unix:" + self.path.replace("\0", "@")
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Limit(NamedTuple):
    """Something that narrows what the process may use, and where it was read."""

    name: str
    value: str
    source: str


class Memory(NamedTuple):
    """A limit in bytes, and what counts toward it. Page cache does not, since the kernel can reclaim it."""

    limit: int
    used: int
    mapped: int  # the page cache that programs have mapped: their libraries, and often their weights
    source: str

    @property
    def free(self) -> int:
        return self.limit - self.used

    def __str__(self) -> str:
        return f"{mebibytes(self.used)} of {mebibytes(self.limit)} are in use ({self.source})"


class Machine(NamedTuple):
    """The host's topology and what this process may use of it. Unknown groups are None."""

    online: CpuSet
    allowed: CpuSet
    cores: tuple[CpuSet, ...]
    packages: tuple[CpuSet, ...] | None = None
    nodes: Mapping[int, CpuSet] | None = None
    memory_nodes: NodeSet | None = None
    l3: tuple[CpuSet, ...] | None = None
    kinds: tuple[CpuSet, ...] | None = None
    efficiency: CpuSet = CpuSet()
    quota: float | None = None
    nearest_memory: Mapping[int, NodeSet] | None = None  # for nodes whose own memory cannot be used
    limits: tuple[Limit, ...] = ()
    notes: tuple[Note, ...] = ()
    isolated: CpuSet = CpuSet()  # the kernel moves no thread onto or off these
    distances: Mapping[int, Mapping[int, int]] | None = None  # between the nodes that have CPUs
    memory: Memory | None = None  # the limit with the least room
    vendor: str = ""  # of the CPU, such as AuthenticAMD
    flags: frozenset[str] = frozenset()  # the CPU's instruction sets, as the kernel names them
    huge_pages: str = ""  # the kernel's mode for transparent huge pages: always, madvise or never

    @property
    def has_several_nodes(self) -> bool:
        return sum(map(bool, (self.nodes or {}).values())) > 1

    def memory_near(self, cpus: CpuSet) -> NodeSet:
        """Return the nodes of these CPUs, with the nearest usable ones in place of any that has no memory."""
        nodes = [node for node, own in (self.nodes or {}).items() if own & cpus]
        return NodeSet(near for node in nodes for near in (self.nearest_memory or {}).get(node, [node]))


class Claim(NamedTuple):
    """The CPUs that another launch holds. One in another PID namespace has no pid here."""

    cpus: CpuSet
    pid: int | None = None
    command: str = ""

    def __str__(self) -> str:
        if self.pid is None:
            return "a launch in another container"
        return (
            f"launch {self.pid} ({self.command})"
            if self.command
            else f"launch {self.pid}, or processes that it left behind"
        )


class Request(NamedTuple):
    """What the user asks of the allocator. None means "decide for me"."""

    ninstances: int | None = None
    ncores_per_instance: int | None = None
    ranks: RankSet | None = None
    core_list: CpuSet | None = None
    node_ids: NodeSet | None = None
    use_logical_cores: bool = False
    use_e_cores: bool = False
    reserve_cores: int = 0
    remainder: str = "spread"
    threads: int | None = None
    memory_policy: str = "preferred"
    strict: bool = False
    quota: float | None = None  # a budget that the cgroups do not show
    siblings_count_as_cores: bool = False
    one_per_node: bool = False
    cross_nodes: bool = True
    strategy: str = "close"
    # Which of how many launches this is, where an outer launcher starts several that each plan their own part.
    outer_rank: int = 0
    outer_ranks: int = 1
    redirected: bool = False  # TorchServe starts each worker of each model as a launch of its own
    auto: bool = False  # the count is the most that the cores allow, and memory may lower it

    @property
    def asks_for_every_kind(self) -> bool:
        """Whether efficiency cores are wanted even where the fast ones would do."""
        return self.use_e_cores or self.core_list is not None

    @property
    def uses_siblings(self) -> bool:
        return self.use_logical_cores or self.core_list is not None

    @property
    def size_counts_cpus(self) -> bool:
        return self.siblings_count_as_cores or self.core_list is not None

    def starts(self, rank: int) -> bool:
        """Whether this launch starts that worker of its plan, or leaves it to another."""
        return self.ranks is None or rank in self.ranks


class Worker(NamedTuple):
    """One worker's share of the machine."""

    rank: int
    cpus: CpuSet
    memory_nodes: NodeSet
    threads: int


class Plan(NamedTuple):
    """Every worker's share, and why the other allowed CPUs are idle."""

    workers: tuple[Worker, ...]
    idle_reasons: Mapping[str, CpuSet]
    notes: tuple[Note, ...]

    @property
    def idle(self) -> CpuSet:
        return CpuSet(cpu for cpus in self.idle_reasons.values() for cpu in cpus)


def refuse_warnings(notes: tuple[Note, ...]) -> None:
    """Turn the first warning into the refusal that `--strict` promises."""
    for note in notes:
        if note.warning:
            raise UsageError(f"--strict: {note.message}", note.hint or "drop --strict to run anyway")


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


def counted(count: int, noun: str) -> str:
    """Return `1 core` or `2 cores`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
