"""Probabilistic circuits: exact queries on tables with missing values."""

from branchax.circuits.chow_liu import hidden_chow_liu
from branchax.circuits.circuit import Circuit
from branchax.circuits.files import load, save
from branchax.circuits.fitting import History, fit
from branchax.circuits.graph import Categorical, Gaussian, Product, Sum, from_graph, to_graph
from branchax.circuits.queries import Posterior
from branchax.circuits.structures import dense_regions, mixture, rat_spn

__all__ = [
    "Categorical",
    "Circuit",
    "Gaussian",
    "History",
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
