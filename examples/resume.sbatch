#!/usr/bin/env bash
# A run that is longer than the queue's wall-time limit. Shortly before the limit it saves a
# checkpoint and goes back into the queue, where the same command resumes.
#
#     sbatch examples/resume.sbatch calibrate run.toml --set cluster.kind=local
#
#SBATCH --job-name=mizzle
#SBATCH --time=12:00:00
#SBATCH --nodes=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

most_restarts=20

# Load modules or activate an environment here, unless sbatch was run with mizzle on the PATH.

# In the background, since bash runs no trap while it waits for a foreground command.
trap 'out_of_time=yes; kill -TERM $!' USR1
mizzle "$@" &
wait $!
status=$?
if [ -n "$out_of_time" ]; then
    wait $!
    status=$?
    # 143 is a stop by SIGTERM. A run that failed, or finished just in time, does not come back.
    if [ $status = 143 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt $most_restarts ]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $status
