"""How ranks that torchrun starts meet, and which network they use."""

import multiprocessing
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import stepwell as sw
import torch.distributed
from stepwell import _core, _gloo
from support.cluster import SUBNET, Cluster
from support.processes import DEADLINE
from support.python import ENVIRONMENT, free_port

VARIABLES = ("GLOO_SOCKET_IFNAME", "STEPWELL_INTERFACE", "NCCL_SOCKET_IFNAME")


def test_ranks_agree_on_new_keys_whatever_dead_workers_left():
    store, seen = torch.distributed.HashStore(), set()
    patience = timedelta(seconds=DEADLINE)
    for size in (3, 5, 2, 4):
        for lone_rank in (0, 1, 1):
            with pytest.raises(RuntimeError):
                _gloo._new_prefix(store, lone_rank, size, timedelta(milliseconds=10))
        with ThreadPoolExecutor(size) as ranks:
            asked = [ranks.submit(_gloo._new_prefix, store, r, size, patience) for r in range(size)]
        (prefix,) = {answer.result() for answer in asked}
        assert prefix not in seen
        seen.add(prefix)


def count_sockets(rank, size, port, folder):
    def sockets():
        return sum(link.is_socket() for link in Path("/proc/self/fd").iterdir())

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    before = sockets()
    with sw.Run(folder / "run") as run:
        (folder / f"sockets-{rank}").write_text(str(sockets() - before))
        run.track(model=np.zeros(4))
        run.save(1)


def test_a_rank_does_not_connect_to_every_other(tmp_path):
    size, port = 11, free_port()
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=count_sockets, args=(r, size, port, tmp_path)) for r in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(DEADLINE)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0] * size
    # Rank 0 also serves the store and the control connections.
    assert max(int((tmp_path / f"sockets-{r}").read_text()) for r in range(1, size)) < size - 1


@pytest.fixture
def chosen(monkeypatch):
    found = [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth10", "10.2.0.1")]
    found += [("eth1", "10.1.0.1"), ("ib0", "10.3.0.1")]
    monkeypatch.setattr(_core, "interfaces", lambda: found)

    def choose(own_address="10.1.0.1", one_host=False, **variables):
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (own_address, 0))])
        monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "n1"} | variables)
        with _gloo.chosen_interface(one_host):
            return os.environ.get("GLOO_SOCKET_IFNAME")

    return choose


def test_the_interface_follows_the_users_settings(chosen):
    assert chosen() is None
    assert chosen("127.0.1.1") == "eth10"
    assert chosen("127.0.1.1", MASTER_ADDR="localhost") == "lo"
    assert chosen(one_host=True, NCCL_SOCKET_IFNAME="ib") == "lo"
    for setting, name in {"ib": "ib0", "=eth1": "eth1", "^docker,eth": "ib0"}.items():
        assert chosen(NCCL_SOCKET_IFNAME=setting) == name
    assert chosen(NCCL_SOCKET_IFNAME="^=docker0,eth10,ib") == "eth1"
    assert chosen(STEPWELL_INTERFACE="ib7, ETH1", NCCL_SOCKET_IFNAME="ib") == "eth1"
    assert chosen(GLOO_SOCKET_IFNAME="ib0", STEPWELL_INTERFACE="eth1") == "ib0"
    for variable in VARIABLES[1:]:
        with pytest.raises(sw.InvalidError, match=f"{variable} is 'wlan'.*eth1, ib0"):
            chosen(**{variable: "wlan"})


# The host's name stands for an address of its own that no other host can reach.
DEAD_END = """
ip link add dead0 up type bridge; ip address add 10.78.0.{0}/32 dev dead0
printf '127.0.0.1 localhost\\n{1} n{0}\\n10.77.0.1 a\\n10.77.0.2 b\\n' >/run/hosts-{0}
mount --bind /run/hosts-{0} /etc/hosts
"""


@pytest.mark.long
@pytest.mark.parametrize("setting", ["STEPWELL_INTERFACE=eth0", "NCCL_SOCKET_IFNAME=^lo,dead", ""])
def test_ranks_connect_where_the_hosts_name_is_no_use(processes, location, setting):
    cluster, ranks = Cluster(processes), []
    (processes.folder / "job.py").write_text(
        "import stepwell, stepwell.torch, torch\n"
        "stepwell.torch.init_process_group('gloo')\n"
        "torch.distributed.barrier()\n"
        f"with stepwell.Run({location!r}) as run:\n"
        "    run.track(model={'w': torch.zeros(2)})\n"
        "    run.save(1)\n"
    )
    for rank in (0, 1):
        host = rank + 1
        own = f"10.78.0.{host}" if setting else "127.0.1.1"
        cluster.set_profile(f"n{host}", DEAD_END.format(host, own))
        job = f"RANK={rank} WORLD_SIZE=2 MASTER_ADDR={SUBNET}.1 MASTER_PORT=29500 {setting}"
        job += f" PYTHONPATH={ENVIRONMENT['PYTHONPATH']} {sys.executable} job.py"
        ranks.append(cluster.start(cluster.agent, f"n{host}", job))
    for rank in ranks:
        rank.wait()
    assert sw.Reader(location).latest().step == 1
