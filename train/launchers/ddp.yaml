# One machine, with the whole model on each of 8 GPUs. For another count, add --num_processes N.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
mixed_precision: bf16
