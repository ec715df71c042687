"""Ordinary differential equations, with gradients whose error is controlled too."""

from branchax.ode.odeint import odeint
from branchax.ode.records import Doses, Solution, Stats, Status
from branchax.ode.solve import solve

__all__ = ["Doses", "Solution", "Stats", "Status", "odeint", "solve"]
