"""NumPyro's NUTS on ODE models: one chain, 1,000 + 1,000 draws, default settings, two seeds.

The data are `sir.json` from stan-dev/stat_comp_benchmarks (BSD-3-Clause, © 2017 Stan), and the
Hudson's Bay pelts as `lynx_hare.json` from stan-dev/posteriordb.
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from benchmarks import stan
from benchmarks.harness import Table, figure, main
from branchax import ode
from examples.fit_epidemic import model as sir_model

SEEDS = range(2)
# The reference posteriors' means and standard deviations.
SIR = [1.0120, 0.19979, 10.546, 0.35613], [0.0429, 0.00864, 0.717, 0.0253]
LYNX_HARE = [0.5469, 0.02775, 0.8001, 0.02409], [0.0631, 0.00415, 0.0894, 0.00353]


def predation(t, y, rates):
    (hares, lynxes), (birth, eaten, death, fed) = y, rates
    return [(birth - eaten * lynxes) * hares, (fed * hares - death) * lynxes]


def lynx_hare_model(ts, pelts):
    typical, spread = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
    rates = numpyro.sample("rates", dist.TruncatedNormal(typical, spread, low=0))
    noise = numpyro.sample("noise", dist.LogNormal(-1, 1).expand([2]))
    y0 = numpyro.sample("y0", dist.LogNormal(np.log(10), 1).expand([2]))
    ys = ode.solve(predation, y0, ts, rates).ys
    is_valid = (ys > 0).all()
    numpyro.factor("valid", jnp.where(is_valid, 0, -jnp.inf))
    numpyro.sample("pelts", dist.LogNormal(jnp.log(jnp.where(is_valid, ys, 1)), noise), obs=pelts)


def sampler(model, *data):
    """Returns a function from a seed to the draws and the seconds taken, compilation apart."""

    def run(key, *data):
        mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key, *data)
        return mcmc.get_samples()["rates"]

    compiled = jax.jit(run).lower(jax.random.key(0), *data).compile()

    def sample(seed):
        start = time.perf_counter()
        return np.asarray(compiled(jax.random.key(seed), *data)), time.perf_counter() - start

    return sample


def report(model, reference, samplers):
    table = Table("NUTS", "model", "sampler", "seconds, by seed", "largest miss of a mean in sd")
    runs = [[sample(seed) for sample in samplers.values()] for seed in SEEDS]
    for name, own in zip(samplers, zip(*runs)):
        misses = [(abs(draws.mean(0) - reference[0]) / reference[1]).max() for draws, _ in own]
        table.row(model, name, ", ".join(figure(s) for _, s in own), figure(max(misses)))


def read(folder, name):
    if folder is None:
        sys.exit(f"Pass --data, the folder that holds {name}.")
    return {key: np.array(value) for key, value in json.loads((folder / name).read_text()).items()}


def sir(data):
    table = read(data, "sir.json")
    arguments = 1.0 * table["y0"], 1.0 * table["t"], table["stoi_hat"], table["B_hat"]
    samplers = {"NumPyro with branchax": sampler(sir_model, *arguments)}
    if stan.is_installed():
        samplers["CmdStan"] = lambda seed: stan.sample(seed, *arguments)
    report("SIR", SIR, samplers)


def lynx_hare(data):
    table = read(data, "lynx_hare.json")
    ts, pelts = np.append(0.0, table["ts"]), np.vstack([table["y_init"], table["y"]])
    report(
        "lynx and hare", LYNX_HARE, {"NumPyro with branchax": sampler(lynx_hare_model, ts, pelts)}
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(__doc__, [sir, lynx_hare], data="the folder with the two data files")
