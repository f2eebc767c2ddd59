# Several machines that share the run's folder. Start one launcher on each, with
# --machine_rank N --main_process_ip ADDRESS_OF_MACHINE_0. num_processes counts over all machines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
num_machines: 2
num_processes: 8
gpu_ids: all
main_process_port: 29500
rdzv_backend: static
same_network: true
