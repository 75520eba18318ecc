# The built-in model's second stage, which adds motion, occupancy and the planner. Set start_from to the first.
extends: builtin.yaml
encoder_from: null
start_from: builtin
config: {forecasting: true}
steps: 900
learning_rate: 2.0e-3
decay_share: 0.7
seed: 1
