"""The lab itself, with no driver: if this fails, the other failures here say little."""

from concurrent.futures import ThreadPoolExecutor

from tests.e2e.lab.cluster import Lab


def test_ready_nodes_exchange_rdma_traffic(cluster: Lab) -> None:
    server, client = cluster.nodes
    assert server.is_ready()
    assert client.is_ready()

    pingpong = "timeout 60 ibv_rc_pingpong -d rxe0 -g 1 -n 10"
    with ThreadPoolExecutor() as pool:
        served = pool.submit(server.run, pingpong)
        cluster.wait_for(lambda: server.run("ss -Hltn sport = 18515"), "the server to listen")
        assert "10 iters" in client.run(f"{pingpong} {server.address('rdma0')}")
        assert "10 iters" in served.result()
