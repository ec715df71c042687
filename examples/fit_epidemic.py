"""Fits a cholera model to simulated weekly counts, with NumPyro's NUTS."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from branchax import ode

PRIOR_SCALES = np.array([2.5, 1, 25, 1])


def epidemic(t, y, rates):
    susceptible, infected, _, bacteria = y
    contact, recovery, shedding, decay = rates
    infections = contact * bacteria / (bacteria + 1e6) * susceptible
    recoveries = recovery * infected
    return [
        -infections,
        infections - recoveries,
        recoveries,
        shedding * infected - decay * bacteria,
    ]


def model(y0, ts, cases=None, bacteria=None):
    rates = numpyro.sample("rates", dist.HalfCauchy(PRIOR_SCALES))
    ys = ode.solve(epidemic, y0, ts, rates, t0=0).ys
    expected = jnp.stack([-jnp.diff(ys[:, 0], prepend=y0[0]), ys[:, 3]])
    # Once an epidemic is over, rounding can make a rate negative; a failed solve makes it NaN.
    # NumPyro would stop at either. So give it valid numbers, and reject the draw instead.
    is_valid = (expected > 0).all()
    new_cases, level = jnp.where(is_valid, expected, 1)
    numpyro.factor("valid", jnp.where(is_valid, 0, -jnp.inf))
    numpyro.sample("cases", dist.Poisson(new_cases), obs=cases)
    numpyro.sample("bacteria", dist.LogNormal(jnp.log(level), 0.15), obs=bacteria)


def simulate(y0, ts, rates):
    world = numpyro.handlers.seed(numpyro.handlers.condition(model, {"rates": rates}), 0)
    sites = numpyro.handlers.trace(world).get_trace(y0, ts)
    return sites["cases"]["value"], sites["bacteria"]["value"]


def main():
    y0, ts, truth = (
        jnp.array([1e4, 0, 0, 1e4]),
        7.0 * np.arange(1, 21),
        np.array([1, 0.2, 10, 0.33]),
    )
    sampler = MCMC(NUTS(model), num_warmup=200, num_samples=200, progress_bar=False)
    sampler.run(jax.random.key(0), y0, ts, *simulate(y0, ts, truth))
    draws = np.asarray(sampler.get_samples()["rates"])
    names = "contact", "recovery", "shedding", "decay"
    for name, true, mean, deviation in zip(names, truth, draws.mean(0), draws.std(0)):
        print(f"{name:>8}: {mean:.3f} ± {deviation:.3f}, truly {true}")
        assert abs(mean - true) < 4 * deviation


if __name__ == "__main__":
    with jax.enable_x64(True):
        main()
