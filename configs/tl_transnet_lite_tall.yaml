# The most accurate recipe for a CPU: tl_transnet_lite at 192 x 96 instead of 128 x 64.
# The larger input reaches the same validation mAP in under half the steps, so it benefits from a longer run.
_base_: tl_transnet_lite

model:
  name: tl_transnet_lite_tall

data:
  # Background augmentation costs mAP on unchanged images, and has not been run with this recipe.
  remove_background: 0
  swap_background: 0
  save_dir: log/tl_transnet_lite_tall

train:
  max_epoch: 11
