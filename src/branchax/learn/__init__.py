"""Act while learning: one network for any batch size, and heads that learn at different times."""

from branchax.learn._learner import Learner
from branchax.learn._multi_head import MultiHead
from branchax.learn._predictor import Predictor
from branchax.learn._records import Report, State
from branchax.learn._update import Update

__all__ = ["Learner", "MultiHead", "Predictor", "Report", "State", "Update"]
