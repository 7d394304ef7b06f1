"""Recognizing torchreid's architectures by the names and shapes of their tensors, without importing torchreid."""

import hashlib

from ..utils.serialization import StateDict, is_classifier

# Model name -> `compute_signature` of its state dict. A test compares the table with torchreid's factory.
SIGNATURES = {
    "resnet18": "14ae06b6c9d3",
    "resnet34": "e9405822ecfc",
    "resnet50": "54737a82a169",
    "resnet101": "0c5d1b90caf0",
    "resnet152": "cb2cadd855a1",
    "resnext50_32x4d": "9f08b0fd3950",
    "resnext101_32x8d": "e61b82c4d004",
    "resnet50_fc512": "4a20efe8844f",
    "se_resnet50": "895101b9a368",
    "se_resnet50_fc512": "3e8dd8dd2430",
    "se_resnet101": "1cf37d991f9e",
    "se_resnext50_32x4d": "80ce922c527a",
    "se_resnext101_32x4d": "840ab498d911",
    "densenet121": "c3c5ed8e5b84",
    "densenet169": "21b1969d5808",
    "densenet201": "d0bf82c15ba8",
    "densenet161": "42fc6d9d906f",
    "densenet121_fc512": "06c44dc4f527",
    "inceptionresnetv2": "c564618e4656",
    "inceptionv4": "1de745c84c7a",
    "xception": "ad9d1987fcdd",
    "resnet50_ibn_a": "d3efceda2b6e",
    "resnet50_ibn_b": "875a7c77279c",
    "nasnsetmobile": "9f8361a93d87",
    "mobilenetv2_x1_0": "fa34051d707b",
    "mobilenetv2_x1_4": "0465e90895b6",
    "shufflenet": "356d3e73ed68",
    "squeezenet1_0": "b4dbbb617a3c",
    "squeezenet1_0_fc512": "26740ac18303",
    "squeezenet1_1": "0ad89d4a706a",
    "shufflenet_v2_x0_5": "7240687e8d69",
    "shufflenet_v2_x1_0": "eb2bc2f71720",
    "shufflenet_v2_x1_5": "69fce2ddb70d",
    "shufflenet_v2_x2_0": "602278d2a9c9",
    "mudeep": "1333aa824f4e",
    "resnet50mid": "0ac6580e8c52",
    "hacnn": "8dc418d4e9f5",
    "pcb_p6": "91743dcc618f",
    "pcb_p4": "91743dcc618f",
    "mlfn": "3e383ee75a75",
    "osnet_x1_0": "abcc17624c94",
    "osnet_x0_75": "1d365978dec1",
    "osnet_x0_5": "6cd7bfd71418",
    "osnet_x0_25": "e02e68fc9c79",
    "osnet_ibn_x1_0": "316dc6d89409",
    "osnet_ain_x1_0": "b2ccb4557856",
    "osnet_ain_x0_75": "a1e6af2b2920",
    "osnet_ain_x0_5": "7dece0cc3aaf",
    "osnet_ain_x0_25": "3e491616d78f",
}


def compute_signature(state: StateDict) -> str:
    """Return a digest of the keys and shapes, except those of the classifier and the optional batch counters."""
    keys = sorted(key for key in state if not is_classifier(key) and not key.endswith("num_batches_tracked"))
    return hashlib.sha256(repr([(key, *state[key].shape) for key in keys]).encode()).hexdigest()[:12]


def find_stock_models(state: StateDict) -> list[str]:
    """Return the names of torchreid's own models that `state` fits."""
    signature = compute_signature(state)
    return [name for name, expected in SIGNATURES.items() if signature == expected]
