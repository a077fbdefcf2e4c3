"""Loops by lanes, with a model that fills several buckets. Usage: FOLDER mpi|links|elastic LOOP...

The last rank says of each whether gradients have left its host while it was in a lane.
"""

import os
import signal
import socket
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from support.lanes import LOOPS, assert_bits, by_hand, plain, train
from support.processes import wait_until

LANES, WIDTH = 7, 1100


def bytes_sent():
    return int(Path("/proc/self/net/dev").read_text().partition("eth0:")[2].split()[8])


def all_has_left():
    tables = (Path("/proc/self/net", name) for name in ("tcp", "tcp6"))
    rows = [row for table in tables if table.exists() for row in table.read_text().splitlines()[1:]]
    return all(row.split()[4].startswith("00000000:") for row in rows)


def most_sent_in_a_lane(folder, name):
    kind, *options = name.split("+")
    loop, sent = LOOPS[kind], [0]

    def watched(model, lane, step):
        is_last = lane.index == LANES - 1
        wait_until(lambda: not is_last or all_has_left(), "the last step's results to leave")
        before = bytes_sent()
        loop(model, lane, step)
        sent.append(bytes_sent() - before if is_last else 0)

    LOOPS[kind] = watched
    found = train(f"{folder}/{name}", kind, LANES, WIDTH, **dict.fromkeys(options, 1))
    LOOPS[kind] = loop
    assert_bits(found, by_hand(kind, LANES, WIDTH), name)
    return max(sent)


def lose_a_host_in_the_backward_pass(folder):
    """n2 dies with most of its gradient on the way, and n1 then tries to send its own."""
    mark = Path("died")

    def die(_):
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)

    def dying(model, lane, step):
        if step == 2 and socket.gethostname() == "n1":
            wait_until(mark.exists, "the other rank to die")
        elif (step, lane.index) == (2, LANES - 1) and not mark.exists():
            model.up.weight.register_hook(die)
        plain(model, lane, step)

    LOOPS["dying"] = dying
    found = train(folder, "dying", LANES, WIDTH, run_options={"elastic": True})
    assert_bits(found, by_hand("plain", LANES, WIDTH))
    print("same bits")


folder, network, *names = sys.argv[1:]
if network == "elastic":
    lose_a_host_in_the_backward_pass(folder)
    sys.exit()
rank, size = (os.environ[f"OMPI_COMM_WORLD_{name}"] for name in ("RANK", "SIZE"))
if network == "links":
    os.environ.update(RANK=rank, WORLD_SIZE=size, MASTER_ADDR="n1", TORCHELASTIC_RUN_ID="test")
for name in names:
    sent = most_sent_in_a_lane(folder, name)
    if int(rank) == int(size) - 1:
        print(name, "overlaps" if sent > 2**17 else "waits", flush=True)
