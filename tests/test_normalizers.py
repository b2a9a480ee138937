"""The normalisers and the buffer against plain loops."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from shared.buffers import RolloutBuffer, minibatches
from shared.normalizers import ObservationNormalizer, RewardNormalizer, RunningMoments


@pytest.mark.parametrize("seed", range(5))
def test_moments_do_not_depend_on_how_the_data_is_cut(seed):
    torch.manual_seed(seed)
    data = torch.randn(50, 3).double() * torch.tensor([0.01, 1, 100]) + torch.tensor([1e4, 0, -5])
    moments = RunningMoments(3)
    for piece in data.tensor_split((torch.randperm(49)[:6] + 1).sort().values):
        moments.update(piece)
    assert_close(moments.mean, data.mean(0))
    assert_close(moments.var, data.var(0, correction=0))


def test_observations_are_clipped_and_applying_changes_nothing():
    normalizer = ObservationNormalizer(2)
    normalizer.update(torch.tensor([[0.0, 5], [4, 5]]))
    before = {name: x.clone() for name, x in normalizer.state_dict().items()}
    assert_close(normalizer(torch.tensor([[6.0, 5], [-98, 6]])), torch.tensor([[2.0, 0], [-5, 5]]))
    assert_close(dict(normalizer.state_dict()), before)


@pytest.mark.parametrize("seed", range(5))
def test_reward_sums_restart_with_episodes_and_carry_across_rollouts(seed):
    torch.manual_seed(seed)
    reward, first, sums = torch.randn(12, 3) + 1, torch.rand(12, 3) < 0.25, []
    for n in range(3):
        running = 0.0
        for t in range(12):
            running = reward[t, n].item() + (0 if first[t, n] else 0.9 * running)
            sums.append(running)
    normalizer = RewardNormalizer(3, gamma=0.9)
    normalizer.update(reward[:5], first[:5])
    normalizer.update(reward[5:], first[5:])
    assert_close(normalizer(reward), reward / float(np.std(sums)))


def test_an_epoch_holds_each_sample_once_with_its_columns_together():
    buffer = RolloutBuffer(5)
    for ids in np.arange(12).reshape(4, 3):
        buffer.add(id=ids, wide=torch.tensor(ids)[:, None].expand(3, 5))
    batch = buffer.stack(torch.device("cpu"))
    assert batch["wide"].shape == (4, 3, 5)
    one, two = (list(minibatches(batch, 4)) for _ in range(2))
    orders = [torch.cat([piece["id"] for piece in epoch]).tolist() for epoch in (one, two)]
    assert sorted(orders[0]) == list(range(12)) and orders[0] != orders[1]
    assert all(torch.equal(piece["wide"][:, 4], piece["id"]) for piece in one)
