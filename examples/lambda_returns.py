"""λ-returns for a batch of trajectories, as one reversed linear recurrence."""

import jax
import numpy as np

import branchax as bx


@jax.jit
def lambda_returns(rewards, discounts, next_values, lambda_):
    """G[t] = r[t] + d[t] * ((1 - λ) * v[t + 1] + λ * G[t + 1]), for arrays of [time, batch].

    A discount of zero ends an episode. After the last step, the value stands in for the return.
    """
    return bx.linear_recurrence(
        discounts * lambda_,
        rewards + discounts * (1 - lambda_) * next_values,
        initial=next_values[-1],
        reverse=True,
    )


def with_a_loop(rewards, discounts, next_values, lambda_):
    returns, later = np.empty_like(rewards), next_values[-1]
    for t in reversed(range(len(rewards))):
        blend = (1 - lambda_) * next_values[t] + lambda_ * later
        returns[t] = later = rewards[t] + discounts[t] * blend
    return returns


def main():
    random = np.random.default_rng(0)
    rewards, next_values = random.normal(size=(2, 200, 16))
    discounts = 0.99 * (random.random(rewards.shape) > 0.05)
    returns = lambda_returns(rewards, discounts, next_values, 0.9)
    expected = with_a_loop(rewards, discounts, next_values, 0.9)
    np.testing.assert_allclose(returns, expected, atol=1e-4)
    print(f"{returns.size} returns agree with a plain loop to {abs(returns - expected).max():.0e}.")


if __name__ == "__main__":
    main()
