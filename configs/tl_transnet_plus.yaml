# The default recipe on a GPU: tl_transnet_lite_fg's choices, on Swin-B and for longer. It has not been run.
_base_: tl_transnet_lite_fg

model:
  name: tl_transnet_fg

data:
  save_dir: log/tl_transnet_plus

train:
  lr: 0.001
  base_lr_mult: 0.1
  max_epoch: 60
  warmup_epochs: 5
  frozen_stages: 0
