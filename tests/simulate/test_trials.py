import torch

from noiseplan.simulate.network.trials import saved_bytes


def test_a_shared_tensor_counts_once_and_freed_ones_count_every_time():
    point = torch.ones(100, requires_grad=True)

    def compute():
        for _ in range(20):
            point.exp()
        return point * point

    assert saved_bytes(compute, point) == 21 * 400
