"""The supervisor's one view of the workers as servers: observe them, have them judged, and tell the front."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from math import inf

from cpulaunch.console import Console
from cpulaunch.core.supervision import LEAVING, POLL, UP, Phase, SlotId, State
from cpulaunch.hook import protocol
from cpulaunch.jobs.job import Job, Prepared
from cpulaunch.jobs.protocols import PROTOCOLS
from cpulaunch.jobs.settings import Source
from cpulaunch.linux.endpoints import Endpoint, endpoint_of
from cpulaunch.linux.loop import Loop
from cpulaunch.serving import advice
from cpulaunch.serving.front import Front
from cpulaunch.serving.haproxy.front import HaproxyFront
from cpulaunch.serving.kernel.front import KernelFront
from cpulaunch.serving.metrics.worker_metrics import WorkerMetrics, share_one_page
from cpulaunch.serving.readiness import judge, notify
from cpulaunch.serving.readiness.judge import Verdict
from cpulaunch.serving.readiness.observe import Observer
from cpulaunch.serving.sockets.addresses import Addresses, WorkerProcesses
from cpulaunch.serving.sockets.handoff import Handoff
from cpulaunch.serving.sockets.worker_socket import WorkerSocket

_NATIVE_BIND_INTERVAL = 0.25


class Service:
    """Knows who serves on the ports of `--listen` and `--base-port`, or on whatever the workers bind."""

    def __init__(
        self, prepared: Prepared, loop: Loop, console: Console, descendants: WorkerProcesses, state: Callable[[], State]
    ) -> None:
        self._loop = loop
        self._state = state
        self._settings = settings = prepared.settings
        serving, policy = settings.serving, settings.policy
        self._console = console
        self._first_port = next(iter(prepared.started.values())).port
        self._rules = judge.rules(settings)
        self._worker_metrics = WorkerMetrics(loop, console, state)
        self._shares_metrics = share_one_page(job.environ for job in prepared.started.values())
        self._addresses = Addresses(console, descendants, self._worker_metrics.lent_inodes)
        self._observer = Observer(settings, self._addresses, loop, console, descendants)
        # These options depend on who serves from the start. Otherwise only `status` or a change asks.
        self._is_watched = bool(serving.metrics or policy.max_memory or notify.VARIABLE in prepared.inherited)
        self._observer.is_asked = self._rules.source is Source.PORT and (self._is_watched or serving.names_a_port)
        self._said: set[object] = set()
        self._next_search = 0.0 if serving.listen and serving.listen.port else inf
        self._fault: str | None = None
        self._handoff: Handoff | None = None
        if settings.lends_sockets:
            try:
                self._handoff = Handoff(
                    loop, self._lend, self._addresses.connect_to_own, self._addresses.release_closed
                )
            except OSError as error:
                console.warn(f"workers cannot be handed a port: no Unix socket ({error.strerror}); use --base-port")
        self.haproxy = HaproxyFront(prepared, self._addresses, loop, console) if prepared.balancer else None
        self.front: Front = self.haproxy or KernelFront(prepared, self._addresses, loop, console)

    def port(self, state: State) -> int | None:
        """Return the port on which a client finds the first worker, if the launcher knows one."""
        accepting = (endpoint.port for key in state.slots for endpoint in self._observer.accepting(key))
        return self._first_port or min(accepting, default=None)

    def addresses(self, state: State) -> list[list[tuple[str, int]]]:
        """Return, for each worker that serves, where a client on this machine may find it."""
        serving, own = self._settings.serving, self._addresses.own_ports(state.serving)
        if self.front.endpoint:
            return [[self.front.endpoint.nearby[1][:2]]]
        found = []
        for key in sorted(state.serving):
            held = [port.endpoint for port in self._addresses.client_ports_of(key)]
            told = serving.base_port and serving.base_port + state.slots[key].rank
            endpoints = held or [one.endpoint for one in own.get(key, ())]
            found.append([one.nearby[1][:2] for one in endpoints if told in (None, one.port)])
        return found

    def knows_a_port(self, state: State, or_their_own: bool) -> bool:
        """Return whether there is a port to drain: one that is named or held, or one that the workers have opened."""
        is_known = self._settings.serving.names_a_port or bool(self._addresses.ports)
        return is_known or (or_their_own and bool(self._addresses.own_ports(state.ids(*UP))))

    @property
    def can_overlap(self) -> bool:
        """Whether a successor can serve on its predecessor's port."""
        return bool(self._settings.serving.listen or self._addresses.for_clients)

    @property
    def shows_who_serves(self) -> bool:
        """Whether each worker will be seen to serve once it does. One worker's port says nothing of the others."""
        is_told = self._rules.source is not Source.PORT or self._settings.serving.names_a_port
        return is_told or self._addresses.shares_a_port or self._settings.map is not None

    @property
    def has_servers(self) -> bool:
        """Whether a worker that serves is a server. A port that it has opened unseen may be a batch job's."""
        return self.shows_who_serves or bool(self._addresses.for_clients)

    def probe_held_ports(self) -> None:
        """Probe a port before a second worker binds it. It is an HTTP server's, which an empty connection suits."""
        self._observer.is_asked |= self._rules.source is Source.PORT and bool(self._addresses.for_clients)

    def waiting_for(self, key: SlotId) -> int | None:
        sockets = self._addresses.lasting_sockets_of(key)
        return sum(one.waiting() for one in sockets) if sockets else None

    def verdicts(self, state: State) -> dict[SlotId, Verdict]:
        observe, now = self._observer.observation, time.monotonic()
        return {key: judge.judge(self._rules, slot, observe(key, slot), now) for key, slot in state.slots.items()}

    def is_settled(self, state: State) -> bool:
        """Probe for someone who wants to know who serves. Return False while those probes need a moment more."""
        if self._rules.source is not Source.PORT:
            return True
        self._observer.is_asked, now = True, time.monotonic()
        self._observer.look(state, now, afresh=True)
        self._observer.remember_ports(state)
        serving = {key for key, verdict in self.verdicts(state).items() if verdict.state == "serving"}
        return serving == state.serving and not self._observer.awaits_a_probe(now)

    def why_not_serving(self, key: SlotId, state: State) -> str:
        slot = state.slots[key]._replace(phase=Phase.STARTING)  # One that has run out of time is leaving by now.
        seen = self._observer.observation(key, slot)
        if judge.judge(self._rules, slot, seen, time.monotonic()).awaits_answer:
            return str(self._observer.request_of(key))
        if health := self._observer.health_of(key):
            return str(health)
        return advice.what_is_missing(seen, key, self._settings, self._addresses)

    def admit(self, key: SlotId, job: Job, secrets: Sequence[str]) -> tuple[Job, socket.socket | None, dict[str, str]]:
        """Return the job with its port, the socket of `--listen` and the variables for a worker that is to start."""
        serving = self._settings.serving
        if self.haproxy and serving.has_private_ports:
            job = job.on_port(self.haproxy.private_port(key))
        variables, listen = self._observer.admit(key, job.port, secrets), serving.lent_address
        lent = self.front.socket_for(key) if listen else None
        if self._handoff:
            hook = protocol.settings_in(job.environ).replace(
                listen_port=listen.port if listen else 0,
                listen_path=os.path.abspath(listen.path) if listen and listen.path.partition("\0")[0] else "",
                stop_wait=self._settings.policy.stop_wait,
                has_named_address=serving.names_a_port,
            )
            if self.haproxy and PROTOCOLS[serving.protocol].hook_restores_client:
                hook = hook.replace(private_port=lent.socket.getsockname()[1] if lent else job.port)
            variables[protocol.VARIABLE] = self._handoff.admit(key, hook).encode()
        if not listen:
            return job, None, variables
        # Workers that bind the port themselves still have variables that name a socket.
        return job, lent.lend().dup() if lent else socket.socket(), variables

    def _lend(self, key: SlotId, offered: socket.socket, request: protocol.Bind) -> socket.socket | None:
        """Return the socket that a worker's hook is to use in place of the one that the program binds, if any."""
        is_unix = offered.family == socket.AF_UNIX
        endpoint = endpoint_of(offered, (request.address[0], 0) if is_unix else tuple(request.address))
        try:
            if request.is_mergeable:
                return self._worker_metrics.lend(key, offered, endpoint, self._addresses.holds)
            if request.is_for_metrics:
                lent = self._addresses.share(self._addresses.for_metrics, key, offered, endpoint)
            else:
                lent = self._socket_for_clients(key, offered, endpoint)
        except OSError as error:
            self._console.warn(f"cannot give a worker a socket on {endpoint} ({error.strerror}); try --base-port")
            return None
        return lent.lend() if lent else None

    def _socket_for_clients(self, key: SlotId, offered: socket.socket, endpoint: Endpoint) -> WorkerSocket | None:
        if self._settings.serving.lent_address:
            return self.front.socket_for(key, endpoint)
        if offered.family != socket.AF_UNIX:
            return self._addresses.share(self._addresses.for_clients, key, offered, endpoint)
        if self._settings.serving.balance == "clients" and self._is_news("clients"):
            self._console.warn("--balance clients cannot tell a Unix socket's clients apart; use a TCP port")
        return self._addresses.share_unix(key, offered, endpoint.address[0])

    def add_worker_metrics(self, own_page: bytes, reply: Callable[[str, bytes], None]) -> None:
        """Answer a scrape of `--metrics`."""
        path = self._settings.serving.worker_metrics
        if not path:
            reply("200 OK", own_page)
            return
        connectors = self._observer.connectors()
        if self._state().serving - connectors.keys():
            self._worker_metrics.complain(
                "--worker-metrics cannot reach a worker that has no port of its own; --base-port gives each one"
            )
        self._worker_metrics.scrape(connectors, path, own_page, reply, is_shared=self._shares_metrics)

    def ended(self, key: SlotId, status: int, state: State) -> str | None:
        """Note a worker's end. If a port may have caused it, return the remedy: once, and for each change."""
        remedy = None
        if "port-advice" not in self._said or state.slots[key].on_trial:
            remedy = advice.failure(key, status, state, self._settings, self._addresses)
        self._said -= {("not-ready", key), ("not-accepting", key)}
        self._said |= {"port-advice"} if remedy else set()
        self._observer.remember_ports(state)
        self._observer.forget(key)
        self._addresses.worker_ended(key)
        self._worker_metrics.forget(key)
        if self.haproxy:
            self.haproxy.ended(key)
        if self._handoff:
            self._handoff.forget(key)
        return remedy

    def paused(self, seconds: float) -> None:
        self._observer.postpone(seconds)

    def follow(self, state: State) -> None:
        """Steer new connections to the workers that serve, and close the sockets that no worker will need."""
        if self._handoff:
            self._handoff.mark_as_leaving(state.ids(*LEAVING) if state.drains else (), state.stopping)
        if not (self._addresses.ports or self.front.endpoint):
            return
        self.front.steer(state, self.verdicts(state))
        with_sockets = {key for port in self._addresses.ports for key in port.sockets}
        for key in with_sockets - (state.slots.keys() - state.ids(Phase.DONE)):
            self.front.remove(key)

    def look(self, state: State, now: float) -> dict[SlotId, Verdict]:
        if self._rules.source is Source.NOTIFY:
            self._observer.is_asked |= self._settings.serving.names_a_port or bool(self._addresses.for_clients)
        if state.policy.restart != "no":
            self.probe_held_ports()  # Whether a worker has served decides whether its exit is a failure.
        self._observer.look(state, now)
        if now >= self._next_search and not (self._addresses.anyone_accepted or state.has_served):
            self._look_for_a_native_bind(state, now)
        verdicts = self.verdicts(state)
        for key, verdict in verdicts.items():
            if request := self._observer.request_of(key):
                if verdict.awaits_answer:
                    request.begin()
                elif state.slots[key].phase in LEAVING:
                    request.close()  # The drain is not to wait for it.
        return verdicts

    def _look_for_a_native_bind(self, state: State, now: float) -> None:
        """Notice a server that binds the port beside the launcher, through SO_REUSEPORT in native code."""
        self._next_search = now + _NATIVE_BIND_INTERVAL
        for key, ports in self._addresses.own_ports(state.ids(*UP)).items():
            if any(own.endpoint.port == self._first_port for own in ports):
                self._fault, self._next_search = self.front.on_native_bind(state.slots[key].rank), inf
                return

    def next_look(self, state: State, now: float) -> float:
        due = [self._observer.next_look(state, now)]
        if self._rules.source is Source.TIME:
            times = [state.slots[key].spawned + self._rules.ready_after for key in state.ids(Phase.STARTING)]
            due += [moment for moment in times if moment > now or not self._rules.needs_answer]
        if any(map(self.front.unanswered, state.ids(Phase.STOPPING))):
            due.append(now + POLL)
        return min(due)

    def announce(self, state: State) -> None:
        """Say when all workers serve, once for each set of addresses on which every one of them accepts."""
        if state.change or not state.all_serve:
            return
        where = str(self._settings.serving.listen or "")
        if not where and self._addresses.shares_a_port:
            common = set.intersection(*(set(self._observer.accepting(key)) for key in state.serving))
            where = " and ".join(map(str, sorted(common)))
        is_told = self._rules.source is not Source.PORT
        if (where or is_told) and self._is_news(("serving", is_told or where)):
            who = "the worker serves" if len(state.wanted) == 1 else f"all {len(state.wanted)} workers serve"
            if where or self._settings.policy.ready_timeout:
                self._console.say(f"{who} on {where}" if where else who, "serving")

    def _is_news(self, subject: object) -> bool:
        is_news = subject not in self._said
        self._said.add(subject)
        return is_news

    def periodic_check(self, state: State, now: float) -> str | None:
        """Do the chores of once a second. Return why the launch must fail, if it must."""
        for key in state.ids(*UP, *LEAVING):
            self._addresses.release_closed(key)
            self._addresses.discard_abandoned(key)
        fault, self._fault = self._fault or (self.haproxy.periodic_check() if self.haproxy else None), None
        if not state.stopping:
            self._observer.periodic_check(state, now)
            for key, verdict in self.verdicts(state).items():
                self._warn_of(key, verdict, state, now)
            note = None if self._settings.serving.listen else advice.separate_ports(state, self._addresses)
            if note and self._is_news(note.code):
                self._console.notes([note])
        return fault

    def _warn_of(self, key: SlotId, verdict: Verdict, state: State, now: float) -> None:
        slot, policy = state.slots[key], self._settings.policy
        timeout = min(policy.time_to_serve, (policy.ready_after or 0) + judge.SLOW_START)
        if verdict.is_not_accepting and self._is_news(("not-accepting", key)):
            self._console.warn(str(advice.not_accepting(slot.rank)), "not-accepting", slot.rank)
        if now < slot.spawned + timeout:
            return
        is_looked_at = self._rules.source is not Source.PORT or self._observer.is_asked or self._addresses.shares_a_port
        if verdict.state == "starting" and is_looked_at and self._is_news(("not-ready", key)):
            message = f"worker {slot.rank} is not ready after {timeout:g} s: {self.why_not_serving(key, state)}"
            self._console.warn(
                f"{message}; it may still be loading, and a reload or scale waits for it up to --ready-timeout",
                "not-ready",
                slot.rank,
            )
        elif verdict.state == "running" and self._is_watched and self._is_news(advice.UNKNOWN):
            self._console.warn(str(advice.UNKNOWN), advice.UNKNOWN.code)
