# Two CPU processes over gloo. MULTI_GPU is what makes the launcher start both: MULTI_CPU starts one.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: true
num_processes: 2
main_process_port: 0 # any free port
