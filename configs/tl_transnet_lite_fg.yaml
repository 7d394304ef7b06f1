# The default recipe on a CPU: tl_transnet_lite with foreground pooling and stronger augmentation.
# With --masks, it is more accurate on cameras that the model has not seen.
_base_: tl_transnet_lite

model:
  name: tl_transnet_lite_fg

data:
  transforms: [random_flip, random_occlusion, camera_jitter, pad_crop, random_erase]
  # Without these, the masks add nothing to the plain score on other cameras.
  remove_background: 0.1
  swap_background: 0.1
  save_dir: log/tl_transnet_lite_fg
