# A short second stage on large crops. Trained on small ones alone, the decoder leans on nearby borders and draws stripes.
task: autoencoder
start_from: builtin
scenes: 450
crop_size: [128, 192]
object_share: 0.6
steps: 600
batch_size: 4
optimizer: muon
learning_rate: 4.0e-4
warmup_steps: 20
decay_share: 0.9
seed: 1
