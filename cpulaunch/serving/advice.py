"""Say why a worker does not serve, or has failed, and what to do about it."""

import signal

from cpulaunch.core.model import Note
from cpulaunch.core.supervision import LEAVING, UP, SlotId, State
from cpulaunch.jobs.settings import Settings
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.serving.readiness.judge import REPORTED_AFTER, Observation, Source
from cpulaunch.serving.sockets.addresses import Addresses

UNKNOWN = Note(
    "readiness-unknown",
    "nothing shows when these workers serve, since not each accepts connections on a port",
    "launch with --health PATH, --notify or --ready-after SECONDS, or name the port with --listen or --base-port",
)
_NOT_ABOUT_A_PORT = {128 + number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)} | {0}


def not_accepting(rank: int) -> Note:
    message = f"worker {rank} has stopped accepting connections for {REPORTED_AFTER:g} s, so new ones go to the others"
    return Note("not-accepting", message, "--health and --restart replace a worker that hangs", warning=True)


def what_is_missing(source: Source, seen: Observation, key: SlotId, settings: Settings, addresses: Addresses) -> str:
    """Complete "the worker does not serve:", for any source but `--health`, whose last answer says it."""
    if source is Source.NOTIFY:
        return "it has not sent READY=1 to its NOTIFY_SOCKET"
    if 0 < seen.accepting < seen.earlier_ports:
        return f"it accepts connections on {seen.accepting} of the {seen.earlier_ports} ports that its predecessor had"
    listen, own = settings.serving.lent_address, addresses.own_ports([key]).get(key)
    instead = f" (it listens on {own[0].endpoint})" if own else ""
    if listen:
        return f"it accepts no connection on {listen}{instead}, which it must bind from Python or take as fd 3"
    return f"it accepts no connection on its port{instead}"


def failure(key: SlotId, status: int, state: State, settings: Settings, addresses: Addresses) -> str | None:
    """Return the remedy for a worker that has failed, if a port may be why."""
    slot, seats, listen = state.slots[key], addresses.seats_of(key), settings.serving.lent_address
    if state.stopping or slot.phase in LEAVING or status in _NOT_ABOUT_A_PORT:
        return None
    if any(seat.probe.connection and (seat.probe.accepted or not seat.waiting()) for seat in seats):
        return (
            f"worker {slot.rank} failed just after the empty connection by which the launcher sees that it "
            "serves; --ready-timeout 0 leaves that out"
        )
    if any(seat.probe.accepted for seat in seats):
        return None
    own = {other: ports[0].endpoint for other, ports in addresses.own_ports(state.ids(*UP) - {key}).items()}
    if slot.replaces in own:
        holder = f"the old worker {slot.rank} holds port {own[slot.replaces].port}"
        return f"{holder}; if the new one needs that, use --replace stop-first"
    if (
        slot.replaces is not None
        or settings.serving.base_port
        or settings.serving.has_private_ports
        or (slot.late and len(state.wanted) > 1)
    ):
        return None  # Workers of this program have run side by side already.
    own |= _claims(addresses, key)
    if own:
        endpoint, holder = own[min(own)], f"worker {state.slots[min(own)].rank}"
        cause = f"{holder} holds port {endpoint.port}, and worker {slot.rank} may have failed for want of it"
        remedy = f"--listen {endpoint} shares it among servers that are in Python or take fd 3"
    elif listen and seats and not addresses.anyone_accepted:
        cause = f"worker {slot.rank} never took its socket; if it found port {listen.port} in use, --listen holds it"
        remedy = "a server that the Python hook cannot reach must take fd 3"
    else:
        return None
    return f"{cause}; {remedy}; for any other, write {{port}} in its command and add --listen or --base-port"


def _claims(addresses: Addresses, but: SlotId) -> dict[SlotId, Endpoint]:
    claims = (listener for listener in addresses.listeners.values() if listener.is_claim)
    return {key: listener.endpoint for listener in claims for key in listener.seats if key != but}


def separate_ports(state: State, addresses: Addresses) -> Note | None:
    """A server that looks for a free port, as Gradio does, finds another in each worker."""
    ports: dict[int, set[Endpoint]] = {}
    for key in state.ids(*UP):
        if held := {one.endpoint for one, _ in addresses.places_of(key) if not one.is_for_metrics}:
            ports[state.slots[key].rank] = held
    if len(ports) < 2 or set.intersection(*ports.values()):
        return None
    first, *others = sorted(set.union(*ports.values()))
    message = (
        f"the workers have different ports, such as {first.port} and {others[-1].port}, so each port reaches only some"
    )
    return Note("separate-ports", message, f"--listen {first} gives them one", warning=True)
