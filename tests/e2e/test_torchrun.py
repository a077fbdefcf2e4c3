"""How ranks that torchrun starts meet, and which network they use."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import stepwell as sw
import torch.distributed
from stepwell import _core, _gloo, _group
from support.cluster import SUBNET, Cluster
from support.forks import wait_for_exits
from support.processes import DEADLINE, wait_until
from support.python import ENVIRONMENT

VARIABLES = ("GLOO_SOCKET_IFNAME", "STEPWELL_INTERFACE", "NCCL_SOCKET_IFNAME")
INVITATION = "stepwell/invitation"


def held_store():
    """As torchrun's agent holds it, through all restarts."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )


def start_worker(work, rank, size, port, **variables):
    def run():
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), **variables)
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True")
        work()

    worker = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    worker.start()
    return worker


def assert_succeed(workers):
    assert wait_for_exits(workers, time.monotonic() + DEADLINE) == [0] * len(workers)


def saving(location, step):
    def work():
        with sw.Run(location) as run:
            run.track(model=np.zeros(4))
            run.restore()
            run.save(step)

    return work


def await_invitation(store):
    wait_until(lambda: store.check([INVITATION]) and store.get(INVITATION), "rank 0's invitation")


def test_ranks_meet_whatever_dead_workers_left(location):
    store = held_store()
    for step, size in enumerate((3, 5, 2), start=1):
        work = saving(location, step)
        dead = [start_worker(work, rank, 4, store.port) for rank in (0, 1)]
        await_invitation(store)
        wait_for_exits(dead, deadline=0)
        assert_succeed([start_worker(work, r, size, store.port) for r in reversed(range(size))])
        assert sw.open(location).latest().ranks == size
        assert store.get(INVITATION) == b""


def test_with_a_secret_the_store_alone_admits_nobody(location):
    def refused():
        _group.START_TIMEOUT = timedelta(seconds=0.5)
        with pytest.raises(sw.RankFailedError, match="has not found rank 0"):
            sw.Run(location)

    store, secret = held_store(), {"STEPWELL_SECRET": "sixteen letters!"}
    first = start_worker(saving(location, 1), 0, 2, store.port, **secret)
    await_invitation(store)
    assert b"letters" not in store.get(INVITATION)
    assert_succeed([start_worker(refused, 1, 2, store.port)])
    assert_succeed([first, start_worker(saving(location, 1), 1, 2, store.port, **secret)])


def test_ctrl_c_ends_the_wait_for_the_others(location):
    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            sw.Run(location)

    store = held_store()
    first = start_worker(interrupted, 0, 2, store.port)
    await_invitation(store)
    os.kill(first.pid, signal.SIGINT)
    assert_succeed([first])
    assert store.get(INVITATION) == b""


def test_a_rank_has_no_gloo_group_and_does_not_connect_to_every_other(tmp_path):
    def sockets():
        return sum(link.is_socket() for link in Path("/proc/self/fd").iterdir())

    def count():
        before = sockets()
        with sw.Run(tmp_path / "run") as run:
            run.track(model=np.zeros(4))
            run.restore()
            (tmp_path / f"sockets-{run.rank}").write_text(str(sockets() - before))
            threads = [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
            assert not [name for name in threads if "gloo" in name]
            run.save(1)

    size, store = 24, held_store()
    assert_succeed([start_worker(count, rank, size, store.port) for rank in range(size)])
    # Rank 0 also serves the control connections.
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
