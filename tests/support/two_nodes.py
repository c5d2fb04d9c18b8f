"""cpulaunch, told that its first two CPUs are two NUMA nodes. The guest tier shows where pages really lie."""

from cpulaunch.__main__ import main
from cpulaunch.core.cpuset import CpuSet
from cpulaunch.host import machine

read_machine = machine.read_machine


def with_two_nodes(*arguments, **keywords):
    real = read_machine(*arguments, **keywords)
    cpus = sorted(real.allowed)[:2]
    nodes = {node: CpuSet([cpu]) for node, cpu in enumerate(cpus)}
    return real._replace(allowed=CpuSet(cpus), cores=tuple(nodes.values()), nodes=nodes, memory_nodes=None, l3=None)


machine.read_machine = with_two_nodes
main()
