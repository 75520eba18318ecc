# The built-in model's second stage, for velocities, which the first learns last.
extends: builtin.yaml
start_from: builtin
config: {velocity_weight: 3.0}
steps: 500
batch_size: 3
learning_rate: 1.0e-3
warmup_steps: 15
save_every: 100
seed: 1
