#!/usr/bin/env bash
# sbatch setup/train.sbatch [RECIPE] [key=value ...]   trains in a Slurm job, for as many time limits as it takes
#
# Submit it from the root of the checkout. Shortly before the time limit, the run saves and the job is requeued.
# The signal must come early enough for a step and a checkpoint. docs/gpu-box.md says more.
#
#SBATCH --job-name=appliance
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@1200
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# A requeued job keeps its id, and launching a run that exists resumes it.
run=${RUN_NAME:-slurm-$SLURM_JOB_ID}
out_of_time=false
trap 'out_of_time=true' USR1

# bash handles a signal during `wait`, but not during a command in the foreground.
bash launch.sh "$@" "run.name=$run" --no-tui &
launch=$!
wait "$launch"
status=$?

if ! $out_of_time; then
    # A run that has paused itself is still alive.
    if ((status == 0)); then bash launch.sh stop "$run" >/dev/null; fi
    exit "$status"
fi

echo "The time limit is near, so the run saves and stops."
# The run may not have started yet.
while kill -0 "$launch" 2>/dev/null; do
    bash launch.sh stop "$run" >/dev/null
    sleep 1
done
# A run that has failed is not requeued.
wait "$launch" || exit
scontrol requeue "$SLURM_JOB_ID"
