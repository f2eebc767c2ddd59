# Every GPU in one machine: pass --num_processes for fewer. The scripts pick the precision.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
num_processes: auto # torchrun counts the GPUs
gpu_ids: all
main_process_port: 0 # any free port
