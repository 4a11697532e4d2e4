"""What a simulation spares itself: runs that it has made already, and threads that would only wait."""

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import noiseplan as npl
from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.simulate.simulation import Simulation


def test_no_candidate_runs_twice_on_one_path(make_recipe, simulate):
    recipe, first = make_recipe(steps=2), Candidate(Noise(np.ones(2)))
    both, runs = [first.at_rate(2.0), first], []
    with simulate(recipe) as simulation:
        expected = simulation.errors(both, Paths(0, 2, 2))
    with simulate(recipe) as simulation:
        simulation.on_step = runs.append
        for candidates, draws in ([first], 1), (both, 1), (both, 2), (both, 2):
            found = simulation.errors(candidates, Paths(0, 2, draws))
        assert sum(runs) == pytest.approx(8)
        assert found == pytest.approx(expected)
        assert simulation.errors(both, Paths(0, 2, 2), selecting=True) != pytest.approx(expected)


@pytest.mark.parametrize("is_small", [True, False])
def test_only_a_small_simulation_gives_up_threads_and_it_gives_them_back(make_recipe, monkeypatch, is_small):
    def counts():
        blas = (pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        return torch.get_num_threads(), max(blas, default=1)

    seen, threads = [], torch.get_num_threads()
    monkeypatch.setattr(Simulation, "check_convergence", lambda *_: seen.append(counts()))
    if not is_small:
        monkeypatch.setattr("noiseplan.simulate.resources.CACHE_BYTES", 0)
    with threadpool_limits(2, "blas"):
        torch.set_num_threads(2)
        try:
            before = counts()
            npl.design(make_recipe(steps=1), npl.Budget(rho=50), "linearized", options=npl.Options(paths=1))
            assert (seen, counts()) == ([(1, 1) if is_small else before], before)
        finally:
            torch.set_num_threads(threads)
