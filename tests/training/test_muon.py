import copy

import pytest
import torch
from torch import nn

from tlreid_ext.training.muon import Muon, orthogonalize_matrices


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_orthogonalizing_keeps_the_singular_vectors_and_equalizes_the_values(shape):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(noise, full_matrices=False)
    matrix = left * torch.logspace(0, -2, 8) @ right
    actual, zeros = orthogonalize_matrices(torch.stack([1e-4 * matrix, 0 * matrix]))
    values = (left.T @ actual @ right.T).diagonal()
    torch.testing.assert_close(actual, left * values @ right, rtol=0, atol=1e-3)
    assert 0.6 < values.min() <= values.max() < 1.25
    assert not zeros.any()


def create_network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Flatten(), nn.Linear(8, 4)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def take_step(network, optimizer):
    optimizer.zero_grad()
    network(torch.randn(16, 3, 5, 5, generator=torch.Generator().manual_seed(0))).square().sum().backward()
    optimizer.step()


def test_matrices_move_in_proportion_to_their_norms_and_the_rest_follows_adamw():
    initial = create_network()
    initial[0].weight.data *= 100
    network, reference = copy.deepcopy(initial), copy.deepcopy(initial)
    take_step(network, Muon(network.parameters(), 0.01, 0))
    take_step(reference, torch.optim.AdamW(reference.parameters(), 0.01, weight_decay=0))
    for name, actual in network.state_dict().items():
        before, expected = initial.state_dict()[name], reference.state_dict()[name]
        if name in ("0.weight", "3.weight"):
            assert float((actual - before).norm() / before.norm()) == pytest.approx(0.03, rel=1e-3)
            assert ((actual - before) * (expected - before)).sum() > 0
        else:
            torch.testing.assert_close(actual, expected)


def test_restored_state_continues_identically():
    network = create_network()
    optimizer = Muon(network.parameters(), 0.01, 0.05)
    take_step(network, optimizer)
    restored_network = copy.deepcopy(network)
    restored_optimizer = Muon(restored_network.parameters(), 0.01, 0.05)
    restored_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_step(network, optimizer)
    take_step(restored_network, restored_optimizer)
    torch.testing.assert_close(restored_network.state_dict(), network.state_dict(), rtol=0, atol=0)
