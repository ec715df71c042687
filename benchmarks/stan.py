"""The SIR model in CmdStan, an optional peer: install cmdstanpy, and set CMDSTAN."""

import functools
import importlib.util
import logging
import os
import re
import tempfile
from pathlib import Path

import numpy as np

_SOURCE = """
functions {
  vector epidemic(real t, vector y, vector r) {
    real infections = r[1] * y[4] / (y[4] + 1e6) * y[1];
    real recoveries = r[2] * y[2];
    return [-infections, infections - recoveries, recoveries, r[3] * y[2] - r[4] * y[4]]';
  }
}
data {
  vector[4] y0; array[20] real ts; array[20] int cases; vector[20] bacteria;
  real rtol; real atol; int is_posterior;
}
parameters { vector<lower=0>[4] rates; }
model {
  array[20] vector[4] ys = ode_rk45_tol(epidemic, y0, 0, ts, rtol, atol, 1000000, rates);
  if (is_posterior) {
    rates ~ cauchy(0, [2.5, 1, 25, 1]');
    cases ~ poisson(append_row(y0[1], to_vector(ys[:19, 1])) - to_vector(ys[:, 1]));
    bacteria ~ lognormal(log(ys[:, 4]), 0.15);
  } else {
    target += sum(log(ys[:, 4]));
  }
}
"""
_QUIET = {"chains": 1, "show_progress": False}


def is_installed():
    return "CMDSTAN" in os.environ and importlib.util.find_spec("cmdstanpy") is not None


@functools.cache
def _model():
    import cmdstanpy

    cmdstanpy.utils.get_logger().setLevel(logging.ERROR)
    path = Path(tempfile.gettempdir(), "branchax_sir.stan")
    if not path.exists() or path.read_text() != _SOURCE:
        path.write_text(_SOURCE)
    fastest = {"STAN_NO_RANGE_CHECKS": "true", "STAN_CPP_OPTIMS": "true"}
    return cmdstanpy.CmdStanModel(stan_file=path, cpp_options=fastest)


def _seconds(fit):
    """By Stan's own clock, which leaves out starting the process."""
    text = Path(fit.csv_files[0]).read_text()
    return float(re.findall(r"([\d.]+) seconds \(Total\)", text)[0])


def _gradient_data(y0, ts, rtol, atol):
    unused = {"cases": [0] * 20, "bacteria": [1] * 20, "is_posterior": 0}
    return {"y0": y0, "ts": ts, "rtol": rtol, "atol": atol, **unused}


def gradient(rates, *problem):
    """Of the sum of log B. Stan differentiates in the logarithms of the rates."""
    frame = _model().log_prob(
        {"rates": rates}, _gradient_data(*problem), jacobian=False, sig_figs=17
    )
    return frame.to_numpy()[0, 1:] / rates


def gradient_seconds(rates, *problem):
    """Inside the sampler's own loop, whose steps are too small to leave the point."""
    still = {"step_size": 1e-12, "adapt_engaged": False, "iter_warmup": 0, "max_treedepth": 8}
    fit = _model().sample(
        _gradient_data(*problem), inits={"rates": rates}, iter_sampling=4, **still, **_QUIET
    )
    return _seconds(fit) / fit.method_variables()["n_leapfrog__"].sum()


def sample(seed, y0, ts, cases, bacteria):
    """Returns the draws and the seconds taken, with Stan's default tolerances and settings."""
    data = {"y0": y0, "ts": ts, "cases": cases, "bacteria": bacteria, "is_posterior": 1}
    fit = _model().sample({**data, "rtol": 1e-6, "atol": 1e-6}, seed=seed + 1, **_QUIET)
    return np.asarray(fit.stan_variable("rates")), _seconds(fit)
