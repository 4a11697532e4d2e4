import numpy as np

from noiseplan import demo


def test_the_demos_plan_trains_a_better_model_at_the_same_budget():
    result = demo.run(progress=False)
    assert result.plan.bands > 1
    assert result.learning_rate > result.uniform_learning_rate
    assert max(result.plan.epsilon, result.uniform_plan.epsilon) <= 2
    # Training noise is fresh. The usual gap is 11 points, with a standard error near 1.
    assert np.mean(result.accuracy) > np.mean(result.uniform_accuracy) + 0.03
