# Does generated data help where the real data is short? docs/data-engine.md has the commands and the result.
extends: study-start.yaml
start_from: runs/study-start
steps: 1200
learning_rate: 2.0e-3
warmup_steps: 10
decay_share: 0.8
seed: 1
study:
  evaluation: sim:48
  evaluation_every: 4
  rare: [night, rain, bus, barrier]
  generate: {variants: 1, steps: 4}
