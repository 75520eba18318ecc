# Low-rank adapters on a published checkpoint, for another look on nuScenes' rig. Needs the extra `lora`.
# For another rig, add lora.rank=16 to own-rig.yaml.
task: generator
data: data/own
start_from: flymin/MagicDrive-424x800-450ep
base_licence: see the checkpoint's page; it derives from Stable Diffusion 1.5 and nuScenes
lora: {rank: 16}
trained: []
steps: 5000
gradient_checkpointing: true
learning_rate: 1.0e-4
warmup_steps: 100
picture_every: 500
