"""A double DQN that balances a pole. It acts on one observation at a time, and learns from
minibatches in which only the action taken has a target.

The task is that of Barto, Sutton and Anderson (1983), as in Gymnasium's CartPole-v1: random play
lasts about 22 steps, and an episode at most 500. Training stops once 30 greedy episodes in a row
last that long. Nothing is learned from those, and they are not among the steps that it reports.
"""

import math
import sys
import time

import equinox as eqx
import jax
import numpy as np
import optax

from branchax import learn

LONGEST, DISCOUNT, BATCH, MOST_STEPS = 500, 0.99, 128, 200_000
REWARD = 0.1  # For each step. Less than 1, so that the values stay near a new network's.
SCALE = np.array([1, 1, 10, 1], np.float32)  # The pole's angle is small.


def start(rng):
    return rng.uniform(-0.05, 0.05, 4).astype(np.float32)


def push(state, action):
    """Returns the state 20 ms later, and whether the pole has fallen or the cart has left."""
    _, speed, angle, spin = state.tolist()
    sin, cos = math.sin(angle), math.cos(angle)
    drive = (20 * action - 10 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * drive) / (2 / 3 - 0.05 * cos**2 / 1.1)
    state = state + 0.02 * np.array([speed, drive - 0.05 * turn * cos / 1.1, spin, turn], "float32")
    return state, abs(state[0]) > 2.4 or abs(state[2]) > math.radians(12)


def greedy_return(learner, rng):
    state = start(rng)
    for step in range(LONGEST):
        state, failed = push(state, learner.predict(state).argmax())
        if failed:
            return step + 1
    return LONGEST


def learn_from(learner, batch):
    rows = np.arange(len(batch))
    best = learner.predict(batch["after"]).argmax(1)
    future = learner.predict(batch["after"], target=True)[rows, best]
    targets = np.full((len(batch), 2), np.nan)
    targets[rows, batch["action"]] = REWARD + DISCOUNT * future * ~batch["failed"]
    learner.step(batch["before"], targets)


def train(seed):
    rng = np.random.default_rng(seed)
    scaled = eqx.nn.Lambda(lambda state: state * SCALE)
    network = eqx.nn.Sequential([scaled, eqx.nn.MLP(4, 2, 64, 2, key=jax.random.key(seed))])
    learner = learn.Learner(network, optax.adam(1e-3), optax.huber_loss, example=start(rng))
    fields = [("before", "f4", 4), ("action", "i4"), ("after", "f4", 4), ("failed", "?")]
    replay, state, age = np.zeros(MOST_STEPS, fields), start(rng), 0

    for step in range(MOST_STEPS):
        explores = rng.random() < max(0.05, 1 - step / 5000)
        action = rng.integers(2) if explores else learner.predict(state).argmax()
        after, failed = push(state, action)
        replay[step] = state, action, after, failed
        state, age = (start(rng), 0) if failed or age + 1 == LONGEST else (after, age + 1)
        if step > 1000 and step % 2 == 0:
            learn_from(learner, replay[rng.integers(step, size=BATCH)])
        if step % 100 == 0:
            learner.sync_target()
        if step % 500 == 0 and all(greedy_return(learner, rng) == LONGEST for _ in range(30)):
            break
    return learner, step


if __name__ == "__main__":
    seed, began = int(sys.argv[1]) if sys.argv[1:2] and sys.argv[1].isdigit() else 0, time.time()
    learner, steps = train(seed)
    seconds, rng = time.time() - began, np.random.default_rng(seed + 1000)
    score = np.mean([greedy_return(learner, rng) for _ in range(100)])
    print(f"Trained for {steps:,} steps in {seconds:.0f} s")
    print(f"Mean return {score:.0f} of {LONGEST}, on 100 new episodes")
    assert score >= 475
