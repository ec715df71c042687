"""Filters a hidden Markov model with an associative scan, from observations that have gaps.

A stretch of time is a matrix: entry (i, j) is the log-probability of its observations and of
ending in state j, having been in state i before it. Joining two stretches is a matrix product in
log space, which is associative.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax, logsumexp

import branchax as bx

# A casino now and then swaps its fair die for one that favours six.
START = np.array([0.5, 0.5])
TRANSITION = np.array([[0.95, 0.05], [0.1, 0.9]])
EMISSION = np.array([[1 / 6] * 6, [0.1] * 5 + [0.5]])


def join(earlier, later):
    return logsumexp(earlier[..., :, :, None] + later[..., None, :, :], axis=-2)


@jax.jit
def filter_states(rolls):
    """Returns P(state at t | rolls up to t), and the log-likelihood. A roll of -1 was not seen."""
    log_emission = jnp.log(EMISSION.T)[None]  # [variable, roll, state]
    evidence = bx.indicator_log_lookup(rolls[:, None], log_emission)  # [time, 1, state]
    steps = (jnp.log(TRANSITION) + evidence).at[0].set(jnp.log(START) + evidence[0])
    joint = bx.associative_scan(join, steps)[:, 0]  # The first step made all rows alike.
    return jnp.exp(log_softmax(joint)), logsumexp(joint[-1])


def with_a_loop(rolls):
    beliefs, predicted, log_likelihood = [], START, 0.0
    for roll in rolls:
        joint = predicted * (EMISSION[:, roll] if roll >= 0 else 1)
        log_likelihood += np.log(joint.sum())
        beliefs.append(joint / joint.sum())
        predicted = beliefs[-1] @ TRANSITION
    return np.array(beliefs), log_likelihood


def simulate(length, random):
    states = [random.choice(2, p=START)]
    while len(states) < length:
        states.append(random.choice(2, p=TRANSITION[states[-1]]))
    rolls = [random.choice(6, p=EMISSION[state]) for state in states]
    return np.array(states), np.where(random.random(length) < 0.1, -1, rolls)


def main():
    states, rolls = simulate(500, np.random.default_rng(0))
    beliefs, log_likelihood = filter_states(rolls)
    expected_beliefs, expected_log_likelihood = with_a_loop(rolls)
    np.testing.assert_allclose(beliefs, expected_beliefs, atol=1e-3)
    np.testing.assert_allclose(log_likelihood, expected_log_likelihood, rtol=1e-5)
    print(f"Log-likelihood {log_likelihood:.1f}, as a plain loop gives.")
    accuracy = np.mean(beliefs.argmax(1) == states)
    print(f"The filter names the right die for {accuracy:.0%} of rolls.")


if __name__ == "__main__":
    main()
