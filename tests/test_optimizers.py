"""SOAP against a worked answer, against Adam, and by the symmetry that sets it apart from Adam."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shared import optimizers
from shared.optimizers import Soap


def take_steps(optimizer, weight, gradients):
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


def soap_on(gradients, **settings):
    weight = nn.Parameter(torch.zeros_like(gradients[0]))
    return take_steps(Soap([("weight", weight)], **settings), weight, gradients)


def adam_on(gradients):
    weight = nn.Parameter(torch.zeros_like(gradients[0]))
    return take_steps(torch.optim.Adam([weight], 1e-3, (0.9, 0.99), 1e-6), weight, gradients)


def test_the_first_step_sets_each_singular_value_to_the_rate():
    """The gradient is a rotation times diag(5, 10). Adam would step by each entry's sign."""
    gradient = torch.tensor([[3.0, -8.0], [4.0, 6.0]], dtype=torch.float64)
    expected = -0.1 * torch.tensor([[0.6, -0.8], [0.8, 0.6]], dtype=torch.float64)
    assert_close(soap_on([gradient], lr=0.1), expected, atol=1e-6, rtol=0)


def test_both_moments_follow_the_axes_when_they_turn():
    """At betas of 0.5, gradients (1, 0) and (1, 1) have the covariance [[3, 2], [2, 2]] / 4."""
    angle = math.atan(4) / 2  # of its first principal axis
    expected = torch.tensor([[-1.0, 0.0]], dtype=torch.float64)  # the first step
    for x, y in [(math.cos(angle), math.sin(angle)), (-math.sin(angle), math.cos(angle))]:
        mean, square = (x + 2 * (x + y)) / 3, (x**2 + 2 * (x + y) ** 2) / 3
        expected -= mean / math.sqrt(square) * torch.tensor([x, y], dtype=torch.float64)
    gradients = torch.tensor([[[1.0, 0.0]], [[1.0, 1.0]]], dtype=torch.float64)
    found = soap_on(gradients, lr=1.0, betas=(0.5, 0.5), refresh=1)
    assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_rotating_a_layers_inputs_and_outputs_rotates_its_steps(seed):
    torch.manual_seed(seed)
    gradients = torch.randn(40, 4, 4, dtype=torch.float64)
    rows, columns = torch.linalg.qr(torch.randn(2, 4, 4, dtype=torch.float64)).Q
    turned = rows @ gradients @ columns
    assert_close(soap_on(turned), rows @ soap_on(gradients) @ columns)
    assert (adam_on(turned) - rows @ adam_on(gradients) @ columns).abs().max() > 1e-4


@pytest.mark.parametrize("shape", [(), (5,), (4, 5), (4, 2, 3)])
def test_vectors_and_wide_layers_get_adam(shape, monkeypatch):
    monkeypatch.setattr(optimizers, "WIDEST", 3)
    gradients = torch.randn(40, *shape, dtype=torch.float64)
    assert_close(soap_on(gradients), adam_on(gradients))


def test_a_bias_is_the_weight_of_a_constant_input():
    torch.manual_seed(0)
    with_bias, without = nn.Linear(2, 3).double(), nn.Linear(3, 3, bias=False).double()
    without.weight.data = torch.column_stack([with_bias.weight, with_bias.bias]).detach()
    inputs = torch.randn(20, 8, 3, dtype=torch.float64).index_fill(2, torch.tensor(2), 1)
    for layer in (with_bias, without):
        optimizer = Soap(nn.Sequential(layer).named_parameters())
        for batch in inputs:
            optimizer.zero_grad()
            layer(batch[:, : layer.in_features]).sin().sum().backward()
            optimizer.step()
    assert_close(torch.column_stack([with_bias.weight, with_bias.bias]), without.weight)


def test_frozen_weights_stay_and_each_group_has_its_rate():
    layers = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(2, 2), nn.Linear(2, 1))
    layers[2].weight.requires_grad_(False)
    before = copy.deepcopy(layers.state_dict())
    parts = [(layers[:3], 0.1), (layers[3:], 0.0)]
    optimizer = Soap([{"params": x.named_parameters(), "lr": lr} for x, lr in parts])
    layers(torch.randn(4, 1, 2, 2)).sum().backward()
    optimizer.step()
    moved = {name for name, x in layers.state_dict().items() if not x.equal(before[name])}
    assert moved == {"0.weight", "0.bias", "2.bias"}


@pytest.mark.parametrize("cut", [5, 16])
def test_a_saved_state_goes_on_to_the_same_bits(cut):
    gradients, weight = torch.randn(40, 3, 7), nn.Parameter(torch.zeros(3, 7))
    first, second = (Soap([("weight", weight)]) for _ in range(2))
    take_steps(first, weight, gradients[:cut])
    torch.save(first.state_dict(), "state.pt")
    second.load_state_dict(torch.load("state.pt", weights_only=True))
    assert take_steps(second, weight, gradients[cut:]).equal(soap_on(gradients))


def test_no_gradient_is_no_step_and_a_nan_reaches_the_weights():
    assert not soap_on(torch.zeros(20, 3, 4)).any()
    assert soap_on(torch.full((20, 3, 4), torch.nan)).isnan().all()


def test_parameters_without_names_are_refused():
    with pytest.raises(TypeError, match="named_parameters"):
        Soap(nn.Linear(1, 1).parameters())


def test_two_parameters_of_one_name_are_refused():
    """Only one of them would be trained."""
    first, second = (list(nn.Linear(1, 1).named_parameters()) for _ in range(2))
    with pytest.raises(ValueError, match="same name"):
        Soap(first + second)
    optimizer = Soap(first)
    optimizer.add_param_group({"params": second})  # names may repeat between groups
    with pytest.raises(ValueError, match="same name"):
        optimizer.add_param_group({"params": [("w", nn.Parameter(torch.ones(1))) for _ in "ab"]})
