# The small ThinkTwice's last stage: its decoder layers alone, which learn to mend the coarse head's mistakes.
extends: builtin.yaml
start_from: runs/thinktwice/final
frozen: [encoder.*, teacher.*, coarse.*, layout.*]
config:
  misled_share: 0.6
  distillation_weight: 0.1
steps: 2000
learning_rate: 2.0e-3
seed: 1
