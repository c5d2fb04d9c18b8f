"""cpulaunch with its steering by load taken out, to compare with."""

from cpulaunch.__main__ import main
from cpulaunch.serving.kernel.front import KernelFront

KernelFront._steer_by_load = lambda front: None
main()
