from tests.support.running import reports


def test_workers_on_a_node_without_memory_use_the_other_nodes():
    workers = reports("-n", 2, "--memory-policy", "bind")
    assert [(worker["cpus"], worker["memory"]) for worker in workers] == [
        ([0, 1, 2, 3], "bind:0"),
        ([4, 5, 6, 7], "bind:0"),
    ]
