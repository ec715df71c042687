"""Probabilistic circuits: exact queries on tables with missing values."""

from branchax.circuits._chow_liu import hidden_chow_liu
from branchax.circuits._circuit import Circuit
from branchax.circuits._files import load, save
from branchax.circuits._fitting import History, fit
from branchax.circuits._graph import (
    Categorical,
    Gaussian,
    MultivariateGaussian,
    Product,
    Sum,
    from_graph,
    to_graph,
)
from branchax.circuits._queries import Posterior
from branchax.circuits._structures import dense_regions, mixture, rat_spn

__all__ = [
    "Categorical",
    "Circuit",
    "Gaussian",
    "History",
    "MultivariateGaussian",
    "Posterior",
    "Product",
    "Sum",
    "dense_regions",
    "fit",
    "from_graph",
    "hidden_chow_liu",
    "load",
    "mixture",
    "rat_spn",
    "save",
    "to_graph",
]
