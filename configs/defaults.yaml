# Every key, with its default. The keys of torchreid's scripts/main.py keep their meaning and, unless a comment says
# otherwise, their default. Those marked + are this package's.

model:
  name: resnet50            # the architecture: a tl_transnet model, one of torchreid's, or a registered one
  pretrained: true          # initialize from ImageNet weights
  load_weights: ""          # a Re-ID checkpoint to fine-tune or evaluate
  resume: ""                # a checkpoint to resume from; empty uses the newest in data.save_dir
  backbone_weights: ""      # + a local file of ImageNet weights, used instead of the download
  dropout: 0.5              # + the dropout probability before the classifier of a tl_transnet model

data:
  type: image               # image, or video for stock engines under `tlreid run`
  root: reid-data           # the directory that contains torchreid's data sets
  sources: [market1501]     # the data sets to train on: torchreid's names, directories or CSV lists
  targets: []               # the data sets to evaluate on; empty uses the sources
  path_pattern: ""          # + the labels in each path, quoted, such as "{identity}/{camera}_{}.png"
  masks: ""                 # + a directory of person masks
  validation: 0             # + hold out this many training identities, and evaluate on them instead of the test split
  remove_background: 0.0    # + the fraction of training images that get a black background; requires masks
  swap_background: 0.0      # + the fraction of training images that get another image's background; requires masks
  workers: 4                # the number of data loader processes of stock engines; TwoFoldEngine decodes on threads
  split_id: 0               # the split of a data set that has several, and the seed of generated splits
  height: 0                 # the input height; 0 uses the checkpoint's or the model's, which is 256 for stock models
  width: 0                  # the input width; 0 uses the checkpoint's or the model's, which is 128 for stock models
  combineall: false         # train on the query and gallery splits too
  transforms: [random_flip]  # augmentations: random_flip, random_crop, random_patch, color_jitter, random_erase, + pad_crop, random_occlusion, camera_jitter
  k_tfm: 1                  # the number of augmented copies of each image; above 1 requires a stock engine
  norm_mean: [0.485, 0.456, 0.406]  # the RGB mean that is subtracted from pixel values in [0, 1]
  norm_std: [0.229, 0.224, 0.225]  # the RGB standard deviation that pixel values are then divided by
  save_dir: log             # the output directory for checkpoints, logs and scores
  load_train_targets: false  # also load the targets' training splits, for domain adaptation; requires a stock engine

market1501:
  use_500k_distractors: false  # add the 500,000 distractor images to the gallery

cuhk03:
  labeled_images: false     # use the manually cropped images instead of the detector's
  classic_split: false      # use the 20 original splits instead of the 767/700 split
  use_metric_cuhk03: false  # use the single-gallery-shot metric of the original protocol

sampler:
  train_sampler: RandomSampler  # the name of a torchreid sampler; a loss on pairs always gets identity batches
  train_sampler_t: RandomSampler  # the sampler of the targets' training splits, with data.load_train_targets
  num_instances: 4          # the number of images of each identity in an identity batch
  num_cams: 1               # the number of cameras in a batch of RandomDomainSampler
  num_datasets: 1           # the number of data sets in a batch of RandomDatasetSampler

video:                    # for stock engines under `tlreid run`
  seq_len: 15               # the number of frames sampled from each tracklet
  sample_method: evenly     # how frames are sampled: evenly, random or all
  pooling_method: avg       # how frame features are pooled: avg or max

train:
  optim: adam               # the optimizer: adam, amsgrad, sgd, rmsprop, radam, + adamw
  lr: 0.0003                # the initial learning rate
  weight_decay: 0.0005      # the weight decay coefficient
  max_epoch: 60             # the total number of epochs
  start_epoch: 0            # the index of the first epoch, if no checkpoint is resumed
  batch_size: 32            # the number of images in a training step, summed over all processes
  fixbase_epoch: 0          # the number of initial epochs in which only train.open_layers are trained
  open_layers: [classifier]  # the layers that are trained during train.fixbase_epoch
  staged_lr: false          # multiply the learning rate by train.base_lr_mult outside train.new_layers
  new_layers: [classifier]  # the layers that keep the full learning rate with train.staged_lr
  base_lr_mult: 0.1         # the learning rate multiplier of the other layers with train.staged_lr
  lr_scheduler: single_step  # the learning rate schedule: single_step, multi_step or cosine
  stepsize: [20]            # the decay period in epochs for single_step, or the decay epochs for multi_step
  gamma: 0.1                # the factor by which each decay multiplies the learning rate
  print_freq: 20            # the number of steps between log lines
  seed: 1                   # the random seed
  warmup_epochs: 0.0        # + the number of epochs over which the learning rate rises linearly, step by step
  frozen_stages: 0          # + the number of leading Swin stages that keep their ImageNet weights
  drop_path: 0.0            # + the probability that the last Swin block is skipped; it rises from 0 in the first
  precision: auto           # + the float type in training: fp32, bf16, fp16, or auto for the fastest native one
  compile: auto             # + use torch.compile: true, false, or auto for GPU runs of 2,000 steps or more
  grad_checkpointing: false  # + recompute Swin's activations in the backward pass, to save memory
  keep_checkpoints: 3       # + the number of recent checkpoints to keep besides the evaluated ones; 0 keeps all

sgd:
  momentum: 0.9             # the momentum factor of SGD and RMSprop
  dampening: 0.0            # the dampening of the momentum
  nesterov: false           # use Nesterov momentum

rmsprop:
  alpha: 0.99               # the smoothing constant of the squared gradient

adam:
  beta1: 0.9                # the decay rate of the first moment estimate
  beta2: 0.999              # the decay rate of the second moment estimate

loss:
  name: softmax             # the loss: softmax, triplet, + circle_instance, contrastive_instance, contrastive_circle, circle, instance
  instance_weight: 0.5      # + the weight of the instance loss, which is lambda in eq. 11
  label_smoothing: 0.0      # + the label smoothing of the instance loss
  class_margin: 0.0         # + if positive, the instance loss uses cosine logits with this margin
  circle:
    margin: 0.25            # + the relaxation margin m of the circle loss
    gamma: 32.0             # + the scale factor gamma of the circle loss
  softmax:
    label_smooth: true      # use label smoothing in the cross-entropy of the softmax and triplet losses
  triplet:
    margin: 0.3             # the margin of the triplet loss
    weight_t: 1.0           # the weight of the triplet term
    weight_x: 0.0           # the weight of the cross-entropy term

test:
  batch_size: 100           # the evaluation batch size of stock engines; TwoFoldEngine selects one for the device
  dist_metric: euclidean    # euclidean or cosine, for stock engines; both rank TwoFoldEngine's unit features equally
  normalize_feature: false  # scale features to unit length in stock engines; TwoFoldEngine always does
  ranks: [1, 5, 10, 20]     # the CMC ranks to report
  evaluate: false           # evaluate only, without training
  eval_freq: -1             # the number of epochs between evaluations; -1 evaluates only after training
  start_eval: 0             # the first epoch at which test.eval_freq applies
  rerank: false             # the re-ranking method: false, true for k-reciprocal, + any name that --rerank accepts
  visrank: false            # visualize the rank lists in data.save_dir
  visrank_topk: 10          # the number of gallery images in each visualized rank list
  allow_training_identities: false  # + allow test identities that the checkpoint was trained on
  after_training: true      # + evaluate when training ends
  flip: auto                # + average the features of each image and its mirror image; auto uses the checkpoint's setting
  precision: auto           # + the float type in evaluation: fp32, bf16, fp16, or auto for the fastest native one
  k1: 0                     # + the size of the reciprocal neighborhood in re-ranking; 0 uses the method's default
  k2: 0                     # + the number of neighbors in local query expansion; 0 uses the method's default
  jaccard_weight: 0.7       # + the weight of the Jaccard distance, which is lambda in eq. 17
  fused_original: false     # + in bar, compute the original distance of eq. 17 from the fused features
  ap_rule: torchreid        # + how average precision is integrated: torchreid or trapezoid
