# MagicDrive from Stable Diffusion 1.5: 350 epochs of nuScenes train, on 8 GPUs with 3 scenes each.
task: generator
data: data/nuscenes
split: train
base: stable-diffusion-v1-5/stable-diffusion-v1-5
base_licence: CreativeML OpenRAIL-M
controlnet: {convention: magicdrive}
trained: [controlnet.*, unet.*.neighbour_*, unet.*.connector.*]
frozen: [controlnet.box_encoder.class_tokens]
image_size: [224, 400]
prompt_template: "A driving scene image at {location}. {description}."
shared_noise: true
condition_dropout: 0.25
drop_boxes: false
steps: 410000
batch_size: 3
learning_rate: 8.0e-5
warmup_steps: 375  # the published 3,000 scheduler steps, of which each update on 8 GPUs takes 8
save_every: 2000
picture_every: 2000
