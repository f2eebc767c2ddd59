# Several machines that share the run's folder. Start one launcher on each, with
# --machine_rank N --main_process_ip ADDRESS_OF_MACHINE_0. A launcher cannot see the other machines, so also pass
# --num_machines and --num_processes, which counts over all of them, unless they are as below. slurm.sbatch does that.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
num_machines: 2
num_processes: 8
gpu_ids: all
main_process_port: 29500
rdzv_backend: static
same_network: true
