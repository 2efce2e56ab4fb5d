#!/bin/bash
# sbatch configs/slurm.sbatch attack --model SPEC --data SPEC
# sbatch --nodes 1 configs/slurm.sbatch train --config configs/gan-natural.yaml --data DIR --out MAP
#SBATCH --job-name=sparsegan
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=6
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, so without --out it resumes from this directory.
export SPARSEGAN_OUT="runs/$SLURM_JOB_ID"
grace_seconds=${SPARSEGAN_GRACE:-90}

# Forward SIGUSR1 to the ranks, and terminate the step if they do not exit in $grace_seconds.
forward_signal() {
  is_signaled=1
  scancel --signal=USR1 "$SLURM_JOB_ID"
  (sleep "$grace_seconds" && kill "$srun_pid") &
}
trap forward_signal USR1

srun --kill-on-bad-exit --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  sparsegan "$1" --config configs/cluster.yaml "${@:2}" &
srun_pid=$!
wait "$srun_pid"
status=$?
if [ -n "$is_signaled" ]; then # the trap has interrupted the first wait
  wait "$srun_pid"
  status=$?
fi

# 138 is the exit status after SIGUSR1.
if [ "$status" = 138 ] || { [ -n "$is_signaled" ] && [ "$status" != 0 ]; }; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
