"""Three hosts, n1 to n3, in private namespaces beside a head node; and Slurm on top of them."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support.processes import DEADLINE, wait_until

HOSTS = ("n1", "n2", "n3")
SUBNET = "10.77.0"

# Everything that the cluster starts or mounts goes with the first process of these namespaces.
UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]

SET_UP = f"""
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
hostname head
ip link set lo up
ip link add switch up type bridge
ip address add {SUBNET}.254/24 dev switch
printf '127.0.0.1 localhost\\n{SUBNET}.254 head\\n' >/run/hosts
for number in 1 2 3; do
  host=n$number
  ip netns add $host
  ip link add to-$host master switch up type veth peer name eth0 netns $host
  ip -n $host address add {SUBNET}.$number/24 dev eth0
  ip -n $host link set eth0 up
  ip -n $host link set lo up
  echo "{SUBNET}.$number $host" >>/run/hosts
done
mount --bind /run/hosts /etc/hosts
"""

# Stands in for ssh, and like it hangs when a host vanishes.
# A host's own start-up commands come from /run/profile-HOST.
AGENT = """#!/bin/sh
host=$1
shift
if [ -e /run/down-$host ]; then echo "connect to host $host: No route to host" >&2; exit 255; fi
ip netns exec $host unshare --uts sh -c \\
  "hostname $host; [ ! -e /run/profile-$host ] || . /run/profile-$host; $*"
status=$?
if [ -e /run/down-$host ]; then exec sleep 1d; fi
exit $status
"""

CUT_OFF = """table inet cut {
  chain in { type filter hook input priority 0; iifname "eth0" drop; }
  chain out { type filter hook output priority 0; oifname "eth0" drop; }
}"""


def require_programs(*names):
    missing = [name for name in names if not shutil.which(name)]
    assert not missing, f"{missing} not found; scripts/test installs what the tests need"


def skip_without_rights():
    trial = [*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", "/run"]
    result = subprocess.run(trial, capture_output=True, text=True, timeout=DEADLINE)
    if result.returncode != 0:
        pytest.skip(f"needs the right to make namespaces and mounts: {result.stderr.strip()}")


class Cluster:
    def __init__(self, processes):
        skip_without_rights()
        require_programs("ip", "nft", "nsenter")
        self.processes = processes
        self.agent = processes.folder / "agent"
        self.agent.write_text(AGENT)
        self.agent.chmod(0o755)
        processes.environment.update(
            OMPI_MCA_btl="self,tcp",
            OMPI_MCA_btl_tcp_if_include=f"{SUBNET}.0/24",
            OMPI_MCA_oob_tcp_if_include=f"{SUBNET}.0/24",
            OMPI_MCA_plm_rsh_agent=str(self.agent),
        )
        # The shell stays as the namespace's init, and collects orphans while it waits.
        holder = processes.start(*UNSHARE, "sh", "-ec", f"{SET_UP} echo ready; sleep 1d & wait")
        holder.wait_for("ready")
        self._init = self._only_child(holder)
        self.root = Path(f"/proc/{self._init}/root")

    @staticmethod
    def _only_child(process):
        def find():
            for pid in process.family():
                with contextlib.suppress(OSError):
                    if f"PPid:\t{process.pid}\n" in Path(f"/proc/{pid}/status").read_text():
                        return pid
            return None

        return wait_until(find, "a process to enter the cluster")

    def start(self, *command, **options):
        """Starts a command on the head node."""
        enter = ["nsenter", "--target", self._init, "--net", "--mount", "--uts", "--pid"]
        return self.processes.start(*enter, f"--wdns={self.processes.folder}", *command, **options)

    def run(self, *command, expect=0, **options):
        return self.start(*command, **options).wait(expect)

    def send(self, process, number):
        """Signals a command that `start` started."""
        os.kill(self._only_child(process), number)

    def set_profile(self, host, commands):
        """Shell commands to run before whatever starts on `host`. Their mounts stay private."""
        (self.root / f"run/profile-{host}").write_text(f"{{\n{commands}\n}} || exit\n")

    def cut_off(self, host):
        self.run("ip", "netns", "exec", host, "nft", CUT_OFF)

    def power_off(self, host, job):
        """No farewell leaves the host, since the cable goes first."""
        (self.root / f"run/down-{host}").touch()
        self.cut_off(host)
        self.signal_host(host, job, signal.SIGKILL)

    def heal(self, host):
        """After `cut_off` or `power_off`."""
        self.run("ip", "netns", "exec", host, "nft", "delete table inet cut")
        (self.root / f"run/down-{host}").unlink(missing_ok=True)

    def pids_on(self, host, job):
        network = (self.root / f"run/netns/{host}").stat().st_ino

        def is_there(pid):
            with contextlib.suppress(OSError):
                return os.stat(f"/proc/{pid}/ns/net").st_ino == network

        return list(filter(is_there, job.family()))

    def signal_host(self, host, job, number):
        for pid in self.pids_on(host, job):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


SLURM_CONF = """\
ClusterName=test
SlurmctldHost=head
AuthInfo=socket=/run/slurm/munge.socket,cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval={backfill_seconds}
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
TmpFS=/run/slurm/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
NodeName=n[1-3] CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""

# Keeps Slurm away from the machine's own control groups.
HIDE_CGROUPS = "mount -t tmpfs -o ro tmpfs /sys/fs/cgroup"


class Slurm:
    def __init__(self, cluster, backfill_seconds=30):
        require_programs("munged", "slurmctld", "slurmd", "sbatch")
        self.cluster = cluster
        folder = cluster.root / "run/slurm"
        for name in ("state", *HOSTS):
            (folder / name).mkdir(parents=True)
        (folder / "slurm.conf").write_text(SLURM_CONF.format(backfill_seconds=backfill_seconds))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        cluster.processes.environment["SLURM_CONF"] = "/run/slurm/slurm.conf"

        cluster.run("sh", "-ec", f"{HIDE_CGROUPS}; mungekey -c -k /run/slurm/munge.key")
        files = [f"--{name}-file=/run/slurm/munge.{name}" for name in ("key", "pid", "seed")]
        cluster.start("munged", "-F", "-f", "--socket=/run/slurm/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munged")
        cluster.start("slurmctld", "-D")
        for host in HOSTS:
            cluster.start(cluster.agent, host, f"{HIDE_CGROUPS} && exec slurmd -D")

        def idle_nodes():
            return cluster.run("sinfo", "-h", "-t", "idle", "-o", "%D", expect=None).stdout.strip()

        wait_until(lambda: idle_nodes() == "3", "Slurm's nodes")

    def submit(self, *arguments):
        return Job(self.cluster, self.cluster.run("sbatch", "--parsable", *arguments))


class Job:
    def __init__(self, cluster, sbatch):
        self.cluster = cluster
        self.number = sbatch.stdout.strip()
        self._sbatch = sbatch

    def rank_pid(self, rank):
        # The job inherits sbatch's environment, which makes it part of that family.
        return wait_until(lambda: self._sbatch.find_rank(rank), f"rank {rank}")

    def family(self):
        return self._sbatch.family()

    def pid_of(self, program):
        family = self.family()
        return min(p for p in family if Path(f"/proc/{p}/comm").read_text().strip() == program)

    @property
    def log(self):
        file = self.cluster.processes.folder / f"slurm-{self.number}.out"
        return file.read_text() if file.exists() else ""

    def field(self, name):
        words = self.cluster.run("scontrol", "show", "job", self.number).stdout.split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{name}="))

    def wait_for_state(self, *states):
        def reached():
            state = self.field("JobState")
            assert state in (*states, "PENDING", "RUNNING", "COMPLETING"), f"{state}:\n{self.log}"
            return state in states

        wait_until(reached, f"job {self.number} to be {states}")

    def wait_for(self, text, count=1):
        try:
            wait_until(lambda: self.log.count(text) >= count, repr(text))
        except AssertionError:
            print(self.log)
            raise

    def hurry(self):
        """Spares a requeued job most of its wait."""
        # A node refuses the job if it comes back within the second in which it was ended.
        time.sleep(1.1)
        self.cluster.run("scontrol", "update", f"JobId={self.number}", "StartTime=now")
