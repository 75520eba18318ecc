# One machine, with the weights, gradients and optimiser state sharded over 8 GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: ViewBlock,ResnetBlock2D  # for BEVDet: ResidualBlock
  fsdp_reshard_after_forward: true
