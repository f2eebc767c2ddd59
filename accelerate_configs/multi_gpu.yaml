# Several GPUs in one machine: pass --num_processes for another count. The scripts pick the precision.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
num_processes: 4
gpu_ids: all
main_process_port: 0 # any free port
