"""Ordinary differential equations, with gradients whose error is controlled too."""

from branchax.ode._odeint import odeint
from branchax.ode._records import Doses, Event, Firings, Solution, Stats, Status
from branchax.ode._solve import solve

__all__ = ["Doses", "Event", "Firings", "Solution", "Stats", "Status", "odeint", "solve"]
