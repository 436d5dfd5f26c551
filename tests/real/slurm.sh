#!/usr/bin/env bash
# Runs a command beside a Slurm of two nodes. Each has a network namespace, and none has a way out.
# Usage: unshare --net --mount --pid --fork --mount-proc slurm.sh STATE_DIR COMMAND...
# The daemons end with the command, as it is the first process of their namespace.
set -euo pipefail
state=$1
shift
mkdir -p "$state"/{etc,controller,node1,node2} /run/netns
mount -t tmpfs none /run/netns
ip link set lo up
ip link add cluster type bridge
ip address add 10.99.0.254/24 dev cluster
ip link set cluster up
for n in 1 2; do
    ip netns add node$n
    ip link add link$n type veth peer name eth0 netns node$n
    ip link set link$n master cluster up
    ip -n node$n address add 10.99.0.$n/24 dev eth0
    ip -n node$n link set eth0 up
    ip -n node$n link set lo up
done

head -c 1024 /dev/urandom >"$state/munge.key"
chmod 600 "$state/munge.key"
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" --pid-file="$state/munge.pid" \
    --log-file="$state/munge.log" --seed-file="$state/munge.seed"

cat >"$state/etc/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=localhost(10.99.0.254)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
MinJobAge=3600
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/%n.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/%n.log
NodeName=node1 NodeAddr=10.99.0.1 CPUs=2 RealMemory=8000
NodeName=node2 NodeAddr=10.99.0.2 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL LLN=YES Default=YES State=UP
CONF
# The executor plugin removes SLURM_CONF from the environment, so the config has to be in the default place.
mount --bind "$state/etc" /etc/slurm
slurmctld
for n in 1 2; do
    nsenter --net=/run/netns/node$n slurmd -N node$n
done
for _ in $(seq 60); do
    [ "$(sinfo --noheader --format=%T)" = idle ] && break
    sleep 1
done
status=0
"$@" || status=$?
scontrol --oneliner show jobs >"$state/jobs.txt"
exit $status
