"""Building a network from stored weights. Importing timm or torchreid takes seconds, so it is deferred until then."""

import threading
from typing import Any

import torch
from torch import nn

from ..errors import UserError
from ..model.training_record import TrainingRecord, get_training_record, set_training_record
from ..torchreid_adapter.models import build_stock_model, get_user_model_names
from ..torchreid_adapter.signatures import compute_signature, find_stock_models
from ..utils.serialization import StateDict, is_classifier, load_state_strictly

_BUILD_LOCK = threading.RLock()


def build_network(name: str, identity_count: int, loss: str = "softmax", pretrained: bool = False) -> Any:
    """Build a TL-TransNet, or any model in torchreid's registry."""
    from ..model.backbone import ARCHITECTURES
    from ..model.network import TLTransNet

    build: Any = TLTransNet if name in ARCHITECTURES else build_stock_model
    return build(name, identity_count, loss, pretrained).float()


def is_tl_transnet_state(state: StateDict) -> bool:
    return {"input.size", "input.mean", "input.std", "neck.1.num_batches_tracked"} <= state.keys()


def count_identities(state: StateDict) -> int:
    return next((len(value) for key, value in state.items() if is_classifier(key) and value.ndim == 2), 1)


def recognize_architecture(state: StateDict, source: object) -> str:
    """Return the name of the only model that `state` fits, including the registered ones.

    Raises:
        UserError: If no model fits, or several do. The message names `source`.
    """
    names, signature = find_stock_models(state), compute_signature(state)
    with _BUILD_LOCK, torch.random.fork_rng(devices=[]):
        networks = {name: build_network(name, count_identities(state)) for name in get_user_model_names()}
    if is_tl_transnet_state(state):
        from ..model.backbone import ARCHITECTURES

        with torch.device("meta"):
            networks |= {name: build_network(name, 1) for name in ARCHITECTURES}
    names += [name for name, network in networks.items() if compute_signature(network.state_dict()) == signature]
    if len(names) != 1:
        fits = f"fit each of {', '.join(names)}" if names else "fit no known model"
        raise UserError(
            f"{source} does not name its architecture, and its tensors {fits}; add --model NAME (in Python, model=NAME)"
        )
    return names[0]


class LazyNetwork:
    """The weights of a checkpoint, which become a network on the first call of `get_network`.

    Attributes:
        is_built_in: Whether the architecture is this package's or torchreid's, and not a user's.
    """

    def __init__(self, name: str, state: StateDict, source: object, training_record: TrainingRecord | None) -> None:
        self.name, self._source, self._training_record = name, source, training_record
        is_tl_transnet = name.startswith("tl_transnet") and is_tl_transnet_state(state)
        self.is_built_in = name not in get_user_model_names() and (is_tl_transnet or name in find_stock_models(state))
        self._content: StateDict | nn.Module = _complete_state(state) if self.is_built_in else state

    def get_network(self) -> nn.Module:
        """Return the network, or raise `UserError` if the weights do not fit it."""
        with _BUILD_LOCK:
            if isinstance(state := self._content, dict):
                # Initialization must not advance the caller's generator, nor create inference-only tensors.
                with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                    network = build_network(self.name, count_identities(state))
                    load_state_strictly(network, state, self._source, allow_classifier_mismatch=True)
                set_training_record(network, self._training_record)
                self._content = network
            assert isinstance(self._content, nn.Module)
            return self._content

    def state_dict(self) -> StateDict:
        return content if isinstance(content := self._content, dict) else content.state_dict()

    @property
    def training_record(self) -> TrainingRecord | None:
        return self._training_record if isinstance(content := self._content, dict) else get_training_record(content)


def _complete_state(state: StateDict) -> StateDict:
    """Return `state` as the network will hold it, so that the fingerprint is the same before and after building."""
    counter_keys = (key.replace("running_mean", "num_batches_tracked") for key in state if key.endswith("running_mean"))
    counters = {key: state.get(key, torch.tensor(0)).long() for key in counter_keys}
    return {key: value.float() if value.is_floating_point() else value for key, value in state.items()} | counters
