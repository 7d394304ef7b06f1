import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES

from tlreid_ext import CircleLoss, ContrastiveLoss, InstanceLoss, TwoFoldLoss, UserError

LABELS_AND_SEEDS = st.tuples(st.lists(st.integers(0, 3), min_size=2, max_size=9), st.integers(0, 99))


def generate_features(labels, seed):
    return torch.randn(len(labels), 6, generator=torch.Generator().manual_seed(seed), requires_grad=True)


def compute_reference_circle_loss(features, labels, margin, gamma):
    normalized, losses = F.normalize(features.double()), []
    for anchor, label in enumerate(labels):
        positives = [
            normalized[anchor] @ normalized[p] for p in range(len(labels)) if p != anchor and labels[p] == label
        ]
        negatives = [normalized[anchor] @ normalized[n] for n in range(len(labels)) if labels[n] != label]
        terms = [
            torch.exp(
                gamma * (max(n.item() + margin, 0) * (n - margin) - max(1 + margin - p.item(), 0) * (p - 1 + margin))
            )
            for p in positives
            for n in negatives
        ]
        if terms:
            losses.append(torch.log(1 + sum(terms)))
    return sum(losses) / len(losses) if losses else 0 * normalized.sum()


@given(LABELS_AND_SEEDS, st.sampled_from([0.1, 0.25]), st.sampled_from([1, 32, 64]))
def test_circle_loss_and_gradient_match_reference_loop(batch, margin, gamma):
    labels, features = batch[0], generate_features(*batch)
    actual, expected = (
        CircleLoss(margin, gamma)(features, torch.tensor(labels)),
        compute_reference_circle_loss(features, labels, margin, gamma),
    )
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, features)[0] for loss in (actual, expected)), rtol=1e-3, atol=1e-3
    )


@given(LABELS_AND_SEEDS)
def test_contrastive_loss_matches_reference_loop(batch):
    labels, features = batch[0], generate_features(*batch)
    pairs = [
        (F.cosine_similarity(features[i], features[j], 0).item(), labels[i] == labels[j])
        for i in range(len(labels))
        for j in range(i)
    ]
    positive_terms, negative_terms = (
        [1 - similarity for similarity, is_positive in pairs if is_positive],
        [similarity - 0.3 for similarity, is_positive in pairs if not is_positive and similarity > 0.3],
    )
    expected = sum(sum(terms) / len(terms) for terms in (positive_terms, negative_terms) if terms)
    assert ContrastiveLoss()(features, torch.tensor(labels)).item() == pytest.approx(expected, abs=1e-5)


@given(LABELS_AND_SEEDS, st.sampled_from([0, 0.2]))
def test_instance_loss_matches_reference_loop(batch, margin):
    labels, logits = batch[0], generate_features(*batch).tanh()
    loss_sum = 0
    for row, label in zip(logits.tolist(), labels, strict=True):
        row = [30 * (value - margin * (index == label)) for index, value in enumerate(row)] if margin else row
        loss_sum -= math.log(math.exp(row[label]) / sum(map(math.exp, row)))
    assert InstanceLoss(class_margin=margin)(logits, torch.tensor(labels)).item() == pytest.approx(
        loss_sum / len(labels), rel=1e-4, abs=1e-5
    )


@given(LABELS_AND_SEEDS, st.floats(0, 1))
def test_two_fold_loss_is_equation_11(batch, weight):
    labels, features, logits = (
        torch.tensor(batch[0]),
        generate_features(*batch),
        generate_features(batch[0], batch[1] + 1),
    )
    expected = (1 - weight) * compute_reference_circle_loss(features, batch[0], 0.25, 32) + weight * F.cross_entropy(
        logits, labels
    )
    assert TwoFoldLoss(weight)(logits, features, labels).item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("make_features", [torch.zeros, torch.ones, torch.randn])
@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [0, 1, 2, 3], [5, 5, 5, 5]])
def test_circle_loss_stays_finite(device, dtype, make_features, labels):
    features = make_features(4, 8, dtype=dtype, device=device).requires_grad_()
    loss = CircleLoss(gamma=256)(features, torch.tensor(labels, device=device))
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.isfinite()
    assert features.grad.isfinite().all()


def test_invalid_settings_are_rejected():
    with pytest.raises(UserError, match="between 0 and 1"):
        TwoFoldLoss(1.5)
    with pytest.raises(UserError, match="circle_instance"):
        TwoFoldLoss(name="circle_instanse")
    with pytest.raises(UserError, match="labels"):
        CircleLoss()(torch.ones(4, 2), torch.ones(3))
