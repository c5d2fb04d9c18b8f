"""A program that uses malloc in the ways that its arguments name, and prints a figure for those that have one."""

import ctypes
import resource
import sys
import threading

MIB = 1 << 20
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def filled(size):
    block = ctypes.c_void_p(libc.malloc(size))
    ctypes.memset(block, 7, size)
    return block


def request(count=8, size=12 * MIB):
    for block in [filled(size) for _ in range(count)]:
        libc.free(block)


def resident():
    with open("/proc/self/statm") as file:
        print(int(file.read().split()[1]) * resource.getpagesize() // MIB, flush=True)


def torch():
    __import__("torch")


def faults():
    """Print the page faults of a request, in a thread as a server would run it."""

    def serve():
        request()
        request()
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        request()
        print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()


def threads():
    """Leave 12 idle threads, each of which has served one request."""

    def serve(done):
        request(2, 25 * MIB)
        done.set()
        threading.Event().wait()

    for _ in range(12):
        done = threading.Event()
        threading.Thread(target=serve, args=[done], daemon=True).start()
        done.wait()


def holes():
    """Free 400 MiB, with a live block after each piece."""
    pairs = [(filled(10 * MIB), filled(120 << 10)) for _ in range(40)]
    for large, _ in pairs:
        libc.free(large)


for step in sys.argv[1:]:
    globals()[step]()
