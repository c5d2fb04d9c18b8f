"""Start CPU inference workers, each on its own cores. docs/reference.md describes the Python API."""

__version__ = "0.1.0"
__all__ = ["CpuSet", "CpulaunchError", "CpulaunchWarning", "Note", "Plan", "Worker", "available_cpus", "pin", "plan"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cpulaunch.api import CpulaunchWarning, available_cpus, pin, plan
    from cpulaunch.core.cpuset import CpuSet
    from cpulaunch.core.model import Note, Plan, Worker
    from cpulaunch.errors import CpulaunchError
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, because the command must block signals before it imports anything slow.
        if name not in __all__:
            raise AttributeError(f"module 'cpulaunch' has no attribute {name!r}")
        from cpulaunch import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
