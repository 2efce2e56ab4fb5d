# The defaults of slurm.sbatch. Later configs and options override them.
workers: 4
trainer:
  accelerator: gpu
