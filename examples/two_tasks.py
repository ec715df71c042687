"""Two tasks share a trunk. One has a batch at every step, the other a few rows now and then.

Between its batches, the rare head does not run, and AdamW's momentum and decay leave it alone.
"""

import equinox as eqx
import jax
import numpy as np
import optax

from branchax import learn

rng = np.random.default_rng(0)


def points(count):
    x = rng.normal(size=(count, 2))
    radius = np.linalg.norm(x, axis=1)
    return x, {"radius": radius, "ring": np.digitize(radius, [0.9, 1.5])}


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 3)
    trunk = eqx.nn.MLP(2, 32, 32, 1, final_activation=jax.nn.relu, key=keys[0])
    heads = {
        "radius": eqx.nn.Linear(32, "scalar", key=keys[1]),
        "ring": eqx.nn.Linear(32, 3, key=keys[2]),
    }
    learner = learn.Learner(
        learn.MultiHead(trunk, heads),
        optax.adamw(3e-3),
        {"radius": optax.squared_error, "ring": optax.softmax_cross_entropy_with_integer_labels},
        example=np.zeros(2),
        head_optimizers={"ring": optax.adamw(5e-2)},
    )
    for step in range(2000):
        x, targets = points(rng.integers(17, 33))
        if step % 20:
            del targets["ring"]
        else:
            targets["ring"][12:] = -1  # Only a dozen rows are labelled.
        learner.step(x, targets)

    x, targets = points(1024)
    outputs = learner.predict(x)
    error = np.abs(outputs["radius"] - targets["radius"]).mean()
    accuracy = np.mean(outputs["ring"].argmax(1) == targets["ring"])
    print(f"radius, after 2,000 batches: mean error {error:.3f}")
    print(f"ring, after 100 batches: {accuracy:.0%} right")
    assert error < 0.1 and accuracy > 0.85
