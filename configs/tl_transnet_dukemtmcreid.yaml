# The paper's recipe, for those who hold a copy of DukeMTMC-reID. Its authors have withdrawn it.
_base_: tl_transnet_market1501

data:
  sources: [dukemtmcreid]
  save_dir: log/tl_transnet_dukemtmcreid
