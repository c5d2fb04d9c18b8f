"""Say why a worker does not serve, or has failed, and what to do about it."""

import signal

from cpulaunch.core.model import Note
from cpulaunch.core.supervision import LEAVING, UP, SlotId, State
from cpulaunch.jobs.settings import Settings, Source
from cpulaunch.linux.endpoints import Endpoint
from cpulaunch.serving.readiness.judge import REPORTED_AFTER, Observation
from cpulaunch.serving.sockets.addresses import Addresses
from cpulaunch.serving.sockets.ports import SingleWorkerPort

UNKNOWN = Note(
    "readiness-unknown",
    "cpulaunch cannot tell when these workers are ready, since not all of them accept connections on a port",
    "launch with --health PATH, --notify or --ready-after SECONDS, or name the port with --listen or --base-port",
)
_NOT_ABOUT_A_PORT = {128 + number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)} | {0}


def not_accepting(rank: int) -> Note:
    message = f"worker {rank} has stopped accepting connections for {REPORTED_AFTER:g} s, so new ones go to the others"
    return Note("not-accepting", message, "--health and --restart replace a worker that hangs", warning=True)


def what_was_seen(settings: Settings) -> Note:
    """Say what the new workers of a change have shown, and how to have them show more."""
    serving, source = settings.serving, settings.readiness_source
    if serving.request:
        return Note("seen", f"each new worker answered {serving.request} with a 2xx")
    seen = {
        Source.HEALTH: f"passed --health {serving.health}",
        Source.NOTIFY: "sent READY=1",
        Source.TIME: f"ran for {settings.policy.ready_after or 0:g} s, and nothing else was checked",
        Source.PORT: "accepted a connection, which does not show that its model works",
    }[source]
    is_http = source is Source.PORT or (source is Source.HEALTH and serving.protocol != "grpc")
    hint = "launch with --request 'METHOD PATH' to have each answer a real request first" if is_http else ""
    return Note("seen", f"each new worker {seen}", hint)


def what_is_missing(seen: Observation, key: SlotId, settings: Settings, addresses: Addresses) -> str:
    """Complete "the worker does not serve:", for any source but `--health`, whose last answer says it."""
    if settings.readiness_source is Source.NOTIFY and not seen.notified:
        return "it has not sent READY=1 to its NOTIFY_SOCKET"
    if settings.readiness_source is Source.TIME:
        return "--ready-after has not passed"
    if 0 < seen.accepting < seen.earlier_ports:
        return f"it accepts connections on {seen.accepting} of the {seen.earlier_ports} ports that its predecessor had"
    listen, own = settings.serving.lent_address, addresses.own_ports([key]).get(key)
    instead = f" (it listens on {own[0].endpoint})" if own else ""
    if listen:
        return f"it accepts no connection on {listen}{instead}, which it must bind from Python or take as fd 3"
    return f"it accepts no connection on its port{instead}"


def failure(key: SlotId, status: int, state: State, settings: Settings, addresses: Addresses) -> str | None:
    """Return the remedy for a worker that has failed, if a port may be why."""
    slot, sockets, listen = state.slots[key], addresses.lasting_sockets_of(key), settings.serving.lent_address
    if state.stopping or slot.phase in LEAVING or status in _NOT_ABOUT_A_PORT:
        return None
    if any(one.probe.connection and (one.probe.accepted or not one.waiting()) for one in sockets):
        return (
            f"worker {slot.rank} failed just after the empty connection that the launcher opens to check that it "
            "is ready; --ready-timeout 0 turns that check off"
        )
    if any(one.probe.accepted for one in sockets):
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
    singles = (port for port in addresses.ports if isinstance(port, SingleWorkerPort))
    own |= {port.owner: port.endpoint for port in singles if port.owner != key}
    if own:
        endpoint, holder = own[min(own)], f"worker {state.slots[min(own)].rank}"
        cause = (
            f"{holder} holds port {endpoint.port}, "
            f"and worker {slot.rank} may have failed because it needs the same port"
        )
        remedy = f"--listen {endpoint} shares it among servers that are in Python or take fd 3"
    elif listen and sockets and not addresses.anyone_accepted:
        cause = f"worker {slot.rank} never took its socket; if it found port {listen.port} in use, --listen holds it"
        remedy = "a server that the Python hook cannot reach must take fd 3"
    else:
        return None
    return f"{cause}; {remedy}; for any other, write {{port}} in its command and add --listen or --base-port"


def separate_ports(state: State, addresses: Addresses) -> Note | None:
    """Warn if the workers have no port in common, as when a server looks for a free one in each of them."""
    ports: dict[int, set[Endpoint]] = {}
    for key in state.ids(*UP):
        if held := {port.endpoint for port in addresses.client_ports_of(key)}:
            ports[state.slots[key].rank] = held
    if len(ports) < 2 or set.intersection(*ports.values()):
        return None
    first, *others = sorted(set.union(*ports.values()))
    message = (
        f"the workers have different ports, such as {first.port} and {others[-1].port}, so each port reaches only some"
    )
    return Note("separate-ports", message, f"--listen {first} gives them one", warning=True)
