# The paper's recipe. It states SGD with momentum, the learning rate, the batch size, the input size and the epoch
# count. The other settings are the defaults of layumi's baseline.
model:
  name: tl_transnet

data:
  sources: [market1501]
  transforms: [random_flip, pad_crop, random_erase]
  save_dir: log/tl_transnet_market1501

loss:
  name: circle_instance

train:
  optim: sgd
  lr: 0.05
  batch_size: 80
  max_epoch: 100
  staged_lr: true
  new_layers: [neck, classifier]
  base_lr_mult: 0.1
  warmup_epochs: 5
  lr_scheduler: multi_step
  stepsize: [66]

sgd:
  nesterov: true
