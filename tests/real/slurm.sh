#!/usr/bin/env bash
# Runs a command beside a one-node Slurm, in namespaces where only loopback exists.
# Usage: unshare --net --mount --pid --fork --mount-proc slurm.sh STATE_DIR COMMAND...
# The daemons end with the command, as it is the first process of their namespace.
set -euo pipefail
state=$1
shift
mkdir -p "$state"/{etc,controller,node}
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Without a second address, the resolver takes IPv4 to be unconfigured.

head -c 1024 /dev/urandom >"$state/munge.key"
chmod 600 "$state/munge.key"
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" --pid-file="$state/munge.pid" \
    --log-file="$state/munge.log" --seed-file="$state/munge.seed"

cat >"$state/etc/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$state/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
MinJobAge=3600
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
NodeName=localhost CPUs=2 RealMemory=8000
PartitionName=main Nodes=localhost Default=YES State=UP
CONF
# The executor plugin removes SLURM_CONF from the environment, so the config has to be in the default place.
mount --bind "$state/etc" /etc/slurm
slurmctld
slurmd -N localhost
for _ in $(seq 60); do
    [ "$(sinfo --noheader --format=%T)" = idle ] && break
    sleep 1
done
"$@"
scontrol --oneliner show jobs >"$state/jobs.txt"
