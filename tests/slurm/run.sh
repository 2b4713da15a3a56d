#!/usr/bin/env bash
# Starts a SLURM of one node in a scratch folder, runs a command, and removes it all.
#
#     sudo tests/slurm/run.sh               the tests in this folder
#     sudo tests/slurm/run.sh COMMAND...    anything else, such as a shell
#
# Needs root, and Debian's slurm-wlm, munge and iproute2. PYTHON names the interpreter that has
# mizzle, .venv/bin/python by default. Everything runs in namespaces of its own: loopback is the
# only network, and every process ends with this one. No system file or service is touched.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
PYTHON=${PYTHON:-$here/../../.venv/bin/python}
PATH=$(cd "$(dirname "$PYTHON")" && pwd):$PATH:/usr/sbin:/sbin

if [ $$ != 1 ] || [ -z "${MIZZLE_SLURM_FOLDER:-}" ]; then
    [ "$(id -u)" = 0 ] || { echo "slurmd needs root." >&2; exit 1; }
    for program in slurmctld slurmd sbatch munged mungekey unshare ip; do
        command -v $program >/dev/null || {
            echo "There is no $program. Install slurm-wlm, munge and iproute2." >&2
            exit 1
        }
    done
    MIZZLE_SLURM_FOLDER=$(mktemp -d)
    export MIZZLE_SLURM_FOLDER
    trap 'jobs -pr | xargs -r kill -KILL; wait; rm -rf "$MIZZLE_SLURM_FOLDER"' EXIT
    unshare --net --uts --pid --mount-proc --fork --kill-child bash "$0" "$@" <&0 &
    wait $!
    exit
fi

folder=$MIZZLE_SLURM_FOLDER
chmod 755 "$folder" # munged insists that its socket can be reached.
mkdir "$folder/state" "$folder/spool"
hostname localhost
ip link set lo up
# SLURM resolves names with AI_ADDRCONFIG, which fails if 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo

export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=scratch
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=10
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1024
EnforcePartLimits=ALL
SchedulerParameters=batch_sched_delay=0,sched_interval=2
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=16384
PartitionName=short Nodes=localhost Default=YES MaxTime=01:00:00
PartitionName=closed Nodes=localhost State=DOWN
CONF

mungekey --create --keyfile="$folder/munge.key"
munged --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
    --pid-file="$folder/munged.pid" --log-file="$folder/munged.log" --seed-file="$folder/munge.seed"
slurmctld -D >"$folder/slurmctld.log" 2>&1 &
slurmd -D -N localhost >"$folder/slurmd.log" 2>&1 &
until [ "$(sinfo --noheader --partition=short --format=%t 2>/dev/null)" = idle ]; do
    if [ $SECONDS -gt 60 ]; then
        echo "SLURM did not start." >&2
        tail -n 20 "$folder"/*.log >&2
        exit 1
    fi
    sleep 0.2
done

[ $# -gt 0 ] || set -- "$PYTHON" -m pytest -p no:cacheprovider -m slow -v "$here"
"$@"
