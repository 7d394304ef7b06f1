# The basic recipe for a CPU, which our other recipes extend.
# The mAP differences below come from short runs on 250 Market-1501 training identities, scored on 150 others.
# About 1 mAP is noise.
model:
  name: tl_transnet_lite
  dropout: 0

data:
  sources: [market1501]
  transforms: [random_flip, pad_crop, random_erase]
  # These apply only with masks. Together they cost 1.4 mAP on the test split after the full run, and reduce the
  # drop under --stress from 29.2 to 8.3 mAP.
  remove_background: 0.15
  swap_background: 0.15
  save_dir: log/tl_transnet_lite

loss:
  name: circle_instance
  instance_weight: 0.7
  label_smoothing: 0.1
  class_margin: 0.2  # gains about 1 mAP, as does a class-level circle term, which is more complex

train:
  optim: adamw
  lr: 0.002
  weight_decay: 0.05
  batch_size: 64  # 32 loses about 5 mAP, and 128 gains nothing
  max_epoch: 12
  staged_lr: true
  new_layers: [neck, classifier]
  base_lr_mult: 0.2  # half of this backbone rate loses about 2 mAP
  warmup_epochs: 1
  lr_scheduler: cosine
  frozen_stages: 1  # saves time; freezing two stages allows more steps but gains nothing
