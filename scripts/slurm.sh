#!/usr/bin/env bash
# Runs a command beside a private one-node Slurm on loopback, and stops that Slurm afterwards.
# Installs Debian's packages if they are missing. Needs root.
#   scripts/slurm.sh .venv/bin/pytest tests/jobs
set -euo pipefail
export PATH="$PATH:/usr/sbin"

if ! command -v slurmctld slurmd sbatch munged | wc -l | grep -qx 4; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        slurmctld slurmd slurm-client munge >/dev/null
fi

state=$(mktemp -d)
chmod 755 "$state"
daemons=()
stop() {
    scancel --user=root --signal=KILL --full 2>/dev/null || true
    kill "${daemons[@]}" 2>/dev/null || true
    # slurmd can wait for ever to report a job's end to a controller that has gone.
    timeout 5 tail --pid="${daemons[-1]}" --sleep-interval=0.1 -f /dev/null || kill -KILL "${daemons[@]}" 2>/dev/null || true
    wait
    rm -rf "$state"
}
export SLURM_CONF="$state/slurm.conf"
trap stop EXIT

host=$(hostname -s)
read -r controller_port node_port < <(python3 -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(s.getsockname()[1] for s in sockets))')
cat >"$SLURM_CONF" <<CONF
ClusterName=batch_rl_test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=5
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
ReturnToService=2
GresTypes=gpu
NodeName=$host NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000 Gres=gpu:1
PartitionName=test Nodes=$host Default=YES State=UP
PartitionName=hidden Nodes=$host Hidden=YES State=UP
CONF
# A GPU that Slurm hands out and JAX cannot find.
echo "Name=gpu File=/dev/null" >"$state/gres.conf"

(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
munged --foreground --force --socket="$state/munge.socket" --key-file="$state/munge.key" \
    --pid-file="$state/munged.pid" --seed-file="$state/munged.seed" >"$state/munged.log" 2>&1 &
daemons+=($!)
for _ in $(seq 50); do [ -S "$state/munge.socket" ] || sleep 0.1; done
slurmctld -D >"$state/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D >"$state/slurmd.log" 2>&1 &
daemons+=($!)

for _ in $(seq 60); do
    if [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; then
        BATCH_RL_TEST_SLURM=1 "$@"
        exit
    fi
    sleep 0.5
done
tail -n 20 "$state"/*.log >&2
echo "Slurm did not start. Its logs are above." >&2
exit 1
