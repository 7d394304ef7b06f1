# The ResNet-50 baseline of the paper's Table 2: a 512-d bottleneck, a last stride of 1, and the softmax loss.
model:
  name: resnet50_fc512

data:
  sources: [market1501]
  transforms: [random_flip, pad_crop, random_erase]
  save_dir: log/resnet50_baseline

loss:
  name: softmax

train:
  optim: adamw
  lr: 0.004
  weight_decay: 0.05
  batch_size: 64
  max_epoch: 60
  staged_lr: true
  new_layers: [fc, classifier]
  base_lr_mult: 0.3
  warmup_epochs: 2
  lr_scheduler: cosine
