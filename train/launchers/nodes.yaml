# Two machines with 8 GPUs each, which share the folder of --out. On each, add its own
#   --machine_rank R --main_process_ip ADDRESS_OF_RANK_0
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
mixed_precision: bf16
