"""The JSON records that pass between the launcher and the hook: settings in one variable, and a few messages.

Every Python in a worker reads the settings as it starts, so `json` is imported only where it is used.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Mapping

    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda record: record


VARIABLE = "CPULAUNCH_WORKER_HOOK"
# `cpulaunch redirect` sets this to its own interpreter. No launch exists yet, so it is not among the settings.
REDIRECT_PYTHON = "CPULAUNCH_REDIRECT_PYTHON"
LISTEN_FD = 3
WHOLE_LAUNCH = "all"  # stands for a secret in `leaving_address`
CLIENT_HEADER = "cpulaunch-client"  # HAProxy puts the client's address and port here


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Record:
    """Named fields that JSON can hold. A field that is not given has its class's value."""

    def __init__(self, **fields: "Any") -> None:
        vars(self).update(fields)

    def replace(self, **fields: "Any") -> "Self":
        return type(self)(**{**vars(self), **fields})

    def encode(self) -> str:
        import json

        return json.dumps({"record": type(self).__name__, **vars(self)})

    def line(self) -> bytes:
        """Return the record as one line for a stream, which `read` parses."""
        return self.encode().encode() + b"\n"

    @classmethod
    def read(cls, line: bytes) -> "Self":
        """Parse a line as a record of this class. Raise ValueError for anything else."""
        record = decode(line.decode())
        if not isinstance(record, cls):
            raise ValueError(f"not a {cls.__name__}: {line[:80]!r}")
        return record


class Settings(Record):
    """What one worker's hook is to do."""

    log: str = "text"  # how it writes a warning: text, json or quiet
    followers: "Mapping[str, str] | None" = None  # the variables that merely repeat OMP_NUM_THREADS, with their values
    onednn: bool = False  # whether torch's large matrix products go to oneDNN
    cache: str = ""  # the folder of --preload
    node: "int | None" = None  # under --preload, the worker's own among several
    launcher: str = ""  # the abstract socket that takes Bind, Connect and Closed
    secret: str = ""  # names this worker there, whatever wrapper or change of user lies between
    stop_wait: float = 0.0  # for how long streams may go on in a stop of the whole launch
    listen_port: int = 0
    listen_path: str = ""
    has_named_address: bool = False  # by --listen or --base-port, so no other is shared, except for metrics
    private_port: int = 0  # the loopback port on which HAProxy reaches this worker
    first_python: int = 0  # the pid of the outermost Python in the worker, once there is one
    template_channel: int = 0  # in a template of --preload, the descriptor on which it hears from the launcher
    trial_of: int = 0  # the pid of a launcher that only wants to see whether the hook loads


class Bind(Record):
    """A server is about to bind the socket that comes with this. The answer brings one to use in its place, or none."""

    secret: str
    address: "list[Any]"  # for a Unix socket, its absolute path alone
    is_for_metrics: bool
    is_mergeable: bool = False  # plain HTTP, with this worker's own figures


class Connect(Record):
    """The program is about to connect to a port that it was lent. The answer brings a connection to itself, or none."""

    secret: str
    host: str
    port: int


class Closed(Record):
    """The program has closed a socket that it was lent. The launcher's copy would keep the port open."""

    secret: str


class Brief(Record):
    """The launcher describes the program to a new template. The answer is Ready or Unfit."""

    kind: str  # script, module or code
    target: str
    apps: "list[str]"  # the arguments that may name code: `main:app`, `main.py`
    modules: "list[str]"  # of --preload-module
    personal: "list[str]"  # the variables that differ from worker to worker, and that the template does not have
    bindings: "list[str]"  # the variables that no import may set


class Ready(Record):
    """The template has imported these packages. From now on it forks once for each socket that it is sent."""

    imported: "list[str]"
    left: "list[str]"  # listed libraries that the program imports only inside functions


class Unfit(Record):
    """The template cannot fork sound workers."""

    cause: str
    remedy: str


class Forked(Record):
    """A forked worker sends this first, on that socket. The answer is its descriptors, and then an Order."""

    pid: int


class Order(Record):
    """The launcher gives a forked worker the variables, arguments and limits that an exec would have given it."""

    variables: "dict[str, str]"  # only those that differ from the template's, so that what a library has set stays
    unset: "list[str]"
    arguments: "list[str]"
    descriptors: "list[int]"  # the numbers for those that came before this
    own_session: bool
    cpus: "list[int]"  # none if it is not pinned
    fence: str  # a seccomp program in hexadecimal, if any
    blocked: "list[int]"  # signals


def leaving_address(launcher: str, secret: str) -> str:
    """Name the abstract socket that exists while a worker is being retired. Anyone can list such names."""
    return f"\0{launcher}/leaving/{secret[:8]}"


def variable_against_onednn(environ: "Mapping[str, str]") -> str:
    """Name a variable that asks MKL for repeatable results or lowers oneDNN's precision, if one is set."""
    names = "MKL_CBWR", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"
    return next((name for name in names if environ.get(name)), "")


def decode(text: str) -> Record:
    """Parse a record of any class. Raise ValueError for text that `encode` has not written."""
    import json

    kinds = {kind.__name__: kind for kind in Record.__subclasses__()}
    try:
        fields = json.loads(text)
        return kinds[fields.pop("record")](**fields)
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a record: {text[:80]!r}") from error


def settings_in(environ: "Mapping[str, str]") -> Settings:
    """Return the settings in `environ`, or the defaults if it has none. Report unreadable ones on stderr."""
    try:
        return Settings.read(environ[VARIABLE].encode()) if environ.get(VARIABLE) else Settings()
    except ValueError:  # The message leaves out the value, which holds the worker's secret.
        if sys.stderr:
            effect = "so its settings, such as a shared port, do not apply"
            sys.stderr.write(f"cpulaunch: cannot read {VARIABLE}, {effect}; have wrappers pass it on unchanged\n")
        return Settings()
