import torch

from noiseplan.simulate.rehearsal import record_bytes


def test_a_shared_tensor_counts_once_and_freed_ones_count_every_time():
    whole = torch.ones(400, requires_grad=True)

    def compute(records):
        point = whole[: 100 * records].clone()
        for _ in range(20):
            point.exp()
        return point * point

    assert record_bytes(compute, whole) == 21 * 400
