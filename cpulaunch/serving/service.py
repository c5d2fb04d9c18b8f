"""The supervisor's one view of the workers as servers: observe them, have them judged, and tell the front."""

import os
import socket
import time
from collections.abc import Callable
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING

from cpulaunch.console import Console
from cpulaunch.core.supervision import LEAVING, POLL, UP, Phase, SlotId, State
from cpulaunch.hook import protocol
from cpulaunch.jobs.job import Job, Prepared
from cpulaunch.linux.endpoints import endpoint_of
from cpulaunch.linux.loop import Loop
from cpulaunch.serving import advice
from cpulaunch.serving.front import Front
from cpulaunch.serving.kernel.front import SteeredFront
from cpulaunch.serving.readiness import judge, notify
from cpulaunch.serving.readiness.judge import Source, Verdict
from cpulaunch.serving.readiness.observe import Observer
from cpulaunch.serving.sockets.addresses import Addresses, WorkerProcesses
from cpulaunch.serving.sockets.handoff import Handoff

if TYPE_CHECKING:
    from cpulaunch.serving.metrics.worker_metrics import WorkerMetrics

_NATIVE_BIND_INTERVAL = 0.25


def _open_front(prepared: Prepared, addresses: Addresses, loop: Loop, console: Console) -> Front:
    if not prepared.balancer:
        return SteeredFront(prepared, addresses, loop, console)
    from cpulaunch.serving.haproxy.front import HaproxyFront  # Other launches start sooner without it.

    return HaproxyFront(prepared, addresses, loop, console)


class Service:
    """`--listen`, `--base-port`, or whatever the workers bind or tell."""

    def __init__(
        self, prepared: Prepared, loop: Loop, console: Console, descendants: WorkerProcesses, state: Callable[[], State]
    ) -> None:
        self._loop = loop
        self._state = state
        self._settings = settings = prepared.settings
        serving, policy = settings.serving, settings.policy
        self._console = console
        self._first_port = next(iter(prepared.started.values())).port
        self._rules = judge.rules(
            health=bool(serving.health),
            notify=serving.notify,
            ready_after=policy.ready_after,
            ready_timeout=policy.ready_timeout,
            health_timeout=serving.health_timeout,
        )
        self._addresses = Addresses(console, descendants)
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
        self.front = _open_front(prepared, self._addresses, loop, console)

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
            held = [listener.endpoint for listener, _ in self._addresses.places_of(key) if not listener.is_for_metrics]
            told = serving.base_port and serving.base_port + state.slots[key].rank
            endpoints = held or [one.endpoint for one in own.get(key, ())]
            found.append([one.nearby[1][:2] for one in endpoints if told in (None, one.port)])
        return found

    @property
    def knows_a_port(self) -> bool:
        return self._settings.serving.names_a_port or bool(self._addresses.listeners)

    @property
    def can_overlap(self) -> bool:
        """Whether a successor can serve on its predecessor's port."""
        return bool(self._settings.serving.listen) or self._addresses.holds_a_port

    @property
    def shows_who_serves(self) -> bool:
        """Whether a worker will be seen to serve once it does."""
        is_probed = self._addresses.shares_a_port or (self._observer.is_asked and self._addresses.holds_a_port)
        return self._rules.source is not Source.PORT or self._settings.serving.names_a_port or is_probed

    def probe_held_ports(self) -> None:
        """Do not wait for a second worker to bind. These ports belong to HTTP servers, which bear a probe."""
        self._observer.is_asked |= self._rules.source is Source.PORT and self._addresses.holds_a_port

    def waiting_for(self, key: SlotId) -> int | None:
        seats = self._addresses.seats_of(key)
        return sum(seat.waiting() for seat in seats) if seats else None

    def verdicts(self, state: State) -> dict[SlotId, Verdict]:
        observe, now = self._observer.observation, time.monotonic()
        return {key: judge.judge(self._rules, slot, observe(key, slot), now) for key, slot in state.slots.items()}

    def is_settled(self, state: State) -> bool:
        """Someone wants to know who serves. Return False while the probes that this has caused need a moment."""
        if self._rules.source is not Source.PORT:
            return True
        self._observer.is_asked, now = True, time.monotonic()
        self._observer.look(state, now, afresh=True)
        self._observer.remember_ports(state)
        serving = {key for key, verdict in self.verdicts(state).items() if verdict.state == "serving"}
        return serving == state.serving and not self._observer.awaits_a_probe(now)

    def why_not_serving(self, key: SlotId, state: State) -> str:
        if health := self._observer.health_of(key):
            return str(health)
        seen = self._observer.observation(key, state.slots[key])
        return advice.what_is_missing(self._rules.source, seen, key, self._settings, self._addresses)

    def admit(self, key: SlotId, job: Job) -> tuple[Job, socket.socket | None, dict[str, str]]:
        """Return the job with its port, the socket of `--listen` and the variables for a worker that is to start."""
        serving = self._settings.serving
        if serving.has_private_ports:
            job = job.on_port(self.front.private_port(key))
        variables, listen = self._observer.admit(key, job.port), serving.lent_address
        seat = self.front.add(key) if listen else None
        if self._handoff:
            hook = protocol.settings_in(job.environ).replace(
                listen_port=listen.port if listen else 0,
                listen_path=os.path.abspath(listen.path) if listen and listen.path.partition("\0")[0] else "",
                has_named_address=serving.names_a_port,
            )
            if serving.haproxy_is_for and serving.protocol == "http":
                hook = hook.replace(private_port=seat.socket.getsockname()[1] if seat else job.port)
            variables[protocol.VARIABLE] = self._handoff.admit(key, hook).encode()
        if not listen:
            return job, None, variables
        # Workers that bind the port themselves still have variables that name a socket.
        return job, seat.take().dup() if seat else socket.socket(), variables

    def _lend(self, key: SlotId, offered: socket.socket, request: protocol.Bind) -> socket.socket | None:
        is_unix = offered.family == socket.AF_UNIX
        endpoint = endpoint_of(offered, (request.address[0], 0) if is_unix else tuple(request.address))
        try:
            if request.is_mergeable:
                lent = self._worker_metrics.lend(key, offered, endpoint, self._addresses.holds)
                self._addresses.not_for_clients = {
                    os.fstat(one.fileno()).st_ino for one in self._worker_metrics.sockets
                }
                return lent
            if self._settings.serving.lent_address and not request.is_for_metrics:
                seat = self.front.add(key, endpoint)
            elif is_unix:
                seat = self._addresses.share_unix(key, offered, request.address[0])
                if seat and self._settings.serving.balance == "clients" and "clients" not in self._said:
                    self._said.add("clients")
                    self._console.warn("--balance clients cannot tell a Unix socket's clients apart; use a TCP port")
            else:
                seat = self._addresses.share(key, offered, endpoint, request.is_for_metrics)
        except OSError as error:
            self._console.warn(f"cannot give a worker a socket on {endpoint} ({error.strerror}); try --base-port")
            return None
        return seat.take() if seat else None

    @cached_property
    def _worker_metrics(self) -> "WorkerMetrics":
        from cpulaunch.serving.metrics.worker_metrics import WorkerMetrics  # Other launches start sooner without it.

        return WorkerMetrics(self._loop, self._console, self._state)

    def add_worker_metrics(self, own_page: bytes, reply: Callable[[str, bytes], None]) -> None:
        """Answer a scrape of `--metrics`."""
        path = self._settings.serving.worker_metrics
        if not path:
            reply("200 OK", own_page)
            return
        ways = self._observer.ways_to_workers()
        if self._state().serving - ways.keys():
            self._worker_metrics.complain("--worker-metrics cannot reach a worker alone, which takes a port of its own")
        self._worker_metrics.scrape(ways, path, own_page, reply)

    def ended(self, key: SlotId, status: int, state: State) -> str | None:
        """Note a worker's end. If a port may have caused it, return the remedy: once, and for each change."""
        remedy = None
        if "port-advice" not in self._said or state.slots[key].on_trial:
            remedy = advice.failure(key, status, state, self._settings, self._addresses)
        self._said -= {("not-ready", key), ("not-accepting", key)}
        self._said |= {"port-advice"} if remedy else set()
        self._observer.remember_ports(state)
        self._observer.forget(key)
        self._addresses.vacate(key)
        self.front.ended(key)
        if self._addresses.not_for_clients:
            self._worker_metrics.forget(key)
        if self._handoff:
            self._handoff.forget(key)
        return remedy

    def paused(self, seconds: float) -> None:
        self._observer.postpone(seconds)

    def follow(self, state: State) -> None:
        """Steer new connections to the workers that serve, and close the sockets that no worker will need."""
        if not (self._addresses.listeners or self.front.endpoint):
            return
        self.front.steer(state, self.verdicts(state))
        seated = {key for listener in self._addresses.listeners.values() for key in listener.seats}
        for key in seated - (state.slots.keys() - state.ids(Phase.DONE)):
            self.front.remove(key)

    def look(self, state: State, now: float) -> dict[SlotId, Verdict]:
        self._observer.look(state, now)
        if now >= self._next_search and not (self._addresses.anyone_accepted or state.has_served):
            self._look_for_a_native_bind(state, now)
        return self.verdicts(state)

    def _look_for_a_native_bind(self, state: State, now: float) -> None:
        """A server that sets SO_REUSEPORT in native code binds the port beside the launcher, and never takes fd 3."""
        self._next_search = now + _NATIVE_BIND_INTERVAL
        for key, ports in self._addresses.own_ports(state.ids(*UP)).items():
            if any(own.endpoint.port == self._first_port for own in ports):
                self._fault, self._next_search = self.front.give_way(state.slots[key].rank), inf
                return

    def next_look(self, state: State, now: float) -> float:
        due = [self._observer.next_look(state, now)]
        if self._rules.source is Source.TIME:
            due += [state.slots[key].spawned + self._rules.ready_after for key in state.ids(Phase.STARTING)]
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

    def patrol(self, state: State, now: float) -> str | None:
        """Do the chores of once a second. Return why the launch must fail, if it must."""
        for key in state.ids(*UP, *LEAVING):
            self._addresses.release_closed(key)
            self._addresses.discard_abandoned(key)
        fault, self._fault = self._fault or self.front.patrol(), None
        if not state.stopping:
            self._observer.patrol(state, now)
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
                f"{message}; it may go on loading, in a change up to --ready-timeout", "not-ready", slot.rank
            )
        elif verdict.state == "running" and self._is_watched and self._is_news(advice.UNKNOWN):
            self._console.warn(str(advice.UNKNOWN), advice.UNKNOWN.code)
