# One 16 GB T4, the paper's hardware. It has no native bf16.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: false
num_processes: 1
gpu_ids: all # so that a machine without a usable GPU is an error
mixed_precision: fp16
