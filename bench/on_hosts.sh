#!/usr/bin/env bash
# Runs one rank on each of several hosts, which are private network namespaces on one switch.
#
# Usage: on_hosts.sh HOSTS RATE PROGRAM [ARGUMENT...]
#        on_hosts.sh HOSTS RATE --launch STEPWELL [OPTION...] -- PROGRAM [ARGUMENT...]
#   RATE  of each host's link in each direction, such as 1gbit
set -euo pipefail
self=$(readlink -f "$0")
subnet=10.77.0

if [[ $1 == --agent ]]; then
  host=$2 && shift 2
  exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
elif [[ $1 != --inside ]]; then
  exec unshare --net --mount --uts --pid --kill-child --mount-proc "$self" --inside "$@"
fi
count=$2 rate=$3 && shift 3

mount -t tmpfs tmpfs /run
hostname head
ip link set lo up
ip link add switch up type bridge
ip address add $subnet.254/24 dev switch
printf '127.0.0.1 localhost\n%s.254 head\n' $subnet >/run/hosts
limit=(root tbf rate "$rate" burst 128kb latency 50ms)
for ((number = 1; number <= count; number++)); do
  host=n$number
  ip netns add $host
  ip link add to-$host master switch up type veth peer name eth0 netns $host
  ip -n $host address add $subnet.$number/24 dev eth0
  ip -n $host link set eth0 up
  ip -n $host link set lo up
  tc qdisc add dev to-$host "${limit[@]}"
  tc -n $host qdisc add dev eth0 "${limit[@]}"
  echo "$subnet.$number $host" >>/run/hosts
  echo "$host slots=1" >>/run/hostfile
done
mount --bind /run/hosts /etc/hosts
ln -s "$self" /run/on_hosts.sh

export GLOO_SOCKET_IFNAME=eth0
export OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=$subnet.0/24
export OMPI_MCA_oob_tcp_if_include=$subnet.0/24 OMPI_MCA_plm_rsh_agent="/run/on_hosts.sh --agent"
# The hosts share this machine's cores, which MPI cannot know.
if ((count > $(nproc))); then export OMPI_MCA_mpi_yield_when_idle=1; fi
if [[ $1 == --launch ]]; then
  "$2" launch --hostfile /run/hostfile --mca plm_rsh_no_tree_spawn 1 "${@:3}" && exit
  exit 1
fi
mpirun --hostfile /run/hostfile --bind-to none --mca plm_rsh_no_tree_spawn 1 "$@"
