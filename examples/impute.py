"""Fills the gaps in a table of categories and quantities, and says how sure it is of each."""

import jax
import numpy as np

from branchax import circuits

NAMES = ["species", "sex", "island", "mass", "flipper", "bill"]


def penguins(rng, count):
    """Made-up birds of three species."""
    species, sex = rng.integers(3, size=count), rng.integers(2, size=count)
    island = np.where(rng.random(count) < 0.8, species, rng.integers(3, size=count))
    mass = rng.normal(np.array([3.4, 3.5, 4.7])[species] + 0.7 * sex, 0.25)
    flipper = rng.normal(140 + 15 * mass, 3)
    bill = rng.normal(np.array([38, 48, 46])[species] + 3 * sex, 1.5)
    return np.stack([species, sex, island, mass, flipper, bill], axis=1)


if __name__ == "__main__":
    rng, key = np.random.default_rng(0), jax.random.key(0)
    truth = penguins(rng, 3000)
    is_gap = rng.random(truth.shape) < 0.3
    table = np.where(is_gap, np.nan, truth)

    circuit = circuits.hidden_chow_liu(table, key=key, num_latents=16)
    circuit, _ = circuits.fit(circuit, table[500:], key=key, validation=table[:500])
    posterior = jax.device_get(circuit.posterior(table))

    for column, (name, gaps) in enumerate(zip(NAMES, is_gap.T)):
        real = truth[gaps, column]
        if circuit.num_values[column]:
            right = np.mean(posterior.probs[gaps, column].argmax(-1) == real)
            print(f"{name:8} {right:.0%} of the gaps guessed right")
            assert right > 0.65
        else:
            errors = posterior.mean[gaps, column] - real
            covered = np.mean(errors**2 < 4 * posterior.variance[gaps, column])
            print(
                f"{name:8} error {errors.std():.2f}, against {real.std():.2f} for the column's "
                f"mean; {covered:.0%} within two standard deviations"
            )
            assert errors.std() < 0.7 * real.std() and covered > 0.9

    row = table[is_gap.sum(1).argmax()]
    print(f"\nThree draws for the row {row.round(1)}:")
    print(np.asarray(circuit.impute(np.tile(row, (3, 1)), key=key)).round(1))
