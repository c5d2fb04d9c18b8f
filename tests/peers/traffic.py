"""Kinds of traffic for servers/compared.py. Each meets one event, and returns the good things that were then true."""

import contextlib
import http.client
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from cpulaunch.serving.readiness import grpc_check

_TIMEOUT = 20
_SILENCE = 0.4  # before a late first byte


class HttpClient:
    """Keeps its connection for as long as the server does, and never retries. `ask` raises if the request is lost."""

    def __init__(self, port):
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT)

    def ask(self, path):
        self._connection.request("GET", path)
        if self._connection.getresponse().read() != b"...":
            raise ConnectionError("a wrong answer")

    def ask_late(self):
        self._connection.connect()
        time.sleep(_SILENCE)
        self.ask("/sleep/0")

    def close(self):
        self._connection.close()


class GrpcClient:
    def __init__(self, port):
        import grpc  # The other tiers collect this file too, and do not have it.

        self._port, self._error = port, grpc.RpcError
        self._channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.use_local_subchannel_pool", 1)])

    def ask(self, path):
        try:
            answer = b"".join(self._channel.unary_stream("/Model/Ask")(path.encode(), _TIMEOUT))
        except self._error as error:
            raise (ConnectionRefusedError if "refused" in error.details() else ConnectionError)(error) from None
        if answer != b"...":
            raise ConnectionError("a wrong answer")

    def ask_late(self):
        """gRPC's own client speaks at once, so write a call by hand. Any end of that call is an answer."""
        with socket.create_connection(("127.0.0.1", self._port), _TIMEOUT) as connection:
            time.sleep(_SILENCE)
            connection.sendall(grpc_check.request("/"))
            answer = b""
            while grpc_check.read(answer) is None:
                if not (more := connection.recv(1 << 16)):
                    raise ConnectionError("closed")
                answer += more

    def close(self):
        self._channel.close()


def _outcome(request):
    try:
        request()
    except ConnectionRefusedError:
        return "refused"
    except (OSError, http.client.HTTPException):
        return "lost"
    return "answered"


def ask_once(run, path):
    with contextlib.closing(run.client()) as client:
        return _outcome(lambda: client.ask(path))


def _true(**facts):
    return {name for name, is_true in facts.items() if is_true}


def _one_slow_request(run, path):
    with ThreadPoolExecutor() as pool:
        request = pool.submit(ask_once, run, path)
        run.server.expect("began")
        run.event()
        return _true(answered=request.result() == "answered")


def long_request(run):
    """At a TERM it outlasts the 8 s that a stop after a failure has."""
    return _one_slow_request(run, "/sleep/9" if run.is_stop else "/sleep/6")


def stream_with_pauses(run):
    return _one_slow_request(run, "/stream/1.5" if run.is_stop else "/stream/3")


def model_in_a_subprocess(run):
    return _one_slow_request(run, "/model/6")


def _steady_clients(run, count, request, keep_alive):
    outcomes, is_over = [], threading.Event()

    def ask_until_over():
        client = run.client()
        while not is_over.wait(0.005):
            outcomes.append(_outcome(lambda one=client: request(one)))
            if not keep_alive or outcomes[-1] != "answered":
                client.close()
                client = run.client()
        client.close()

    with ThreadPoolExecutor(count) as pool:
        clients = [pool.submit(ask_until_over) for _ in range(count)]
        try:
            time.sleep(1)
            run.event()
        finally:
            is_over.set()
    assert ([one.exception() for one in clients], "answered" in outcomes) == ([None] * count, True)
    return _true(none_lost="lost" not in outcomes, none_refused=run.is_stop or "refused" not in outcomes)


def keep_alive(run):
    return _steady_clients(run, 6, lambda client: client.ask("/sleep/0.01"), keep_alive=True)


def late_first_byte(run):
    return _steady_clients(run, 4, lambda client: client.ask_late(), keep_alive=False)


def new_client(run):
    """In a stop it comes while a request drains, and must learn at once that it has to go elsewhere."""
    if not run.is_stop:
        return _steady_clients(run, 4, lambda client: client.ask("/sleep/0.01"), keep_alive=False)
    with ThreadPoolExecutor() as pool:
        pool.submit(ask_once, run, "/sleep/4")
        run.server.expect("began")
        pool.submit(run.event)
        time.sleep(0.7)
        began = time.monotonic()
        return _true(told_at_once=ask_once(run, "/sleep/0") != "lost" and time.monotonic() < began + 1.5)


def websocket(run):
    """Its client has spoken last, as one that waits for an answer has."""
    import websockets.sync.client

    with websockets.sync.client.connect(f"ws://127.0.0.1:{run.port}/ws") as connection, ThreadPoolExecutor() as pool:
        time.sleep(0.1)
        connection.send("hello")
        event, is_closed = pool.submit(run.event), False
        try:
            connection.recv(3 if run.is_stop else 15)
        except (websockets.ConnectionClosed, TimeoutError) as ending:
            is_closed = getattr(ending, "rcvd", None) is not None
        event.result()
    return _true(closed_by_the_server=is_closed, handler_finished="shut down" in run.server.so_far())


def slow_shutdown_handler(run):
    run.event()
    return _true(handler_finished="shut down" in run.server.so_far())
