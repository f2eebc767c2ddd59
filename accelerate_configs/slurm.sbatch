#!/usr/bin/env bash
# sbatch accelerate_configs/slurm.sbatch train_base.py --out runs/wrn
# Flags of sbatch, such as --nodes=4 --gpus-per-node=8, win over the lines below, and the launch follows what is granted.
# Two minutes before the time limit, training saves a checkpoint and stops. The same command goes on from there.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST_NODE
# srun does not inherit --cpus-per-task from sbatch. Single quotes: each node reads its own SLURM_NODEID.
# Without --kill-on-bad-exit, the other nodes would go on waiting for one that has died.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" \
    bash -c 'exec accelerate launch --config_file accelerate_configs/multi_node.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" "$@"' launch "$@"
