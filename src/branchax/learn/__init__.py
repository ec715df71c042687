"""Act while learning: one network for any batch size, and heads that learn at different times."""

from branchax.learn.learner import Learner
from branchax.learn.multi_head import MultiHead
from branchax.learn.predictor import Predictor
from branchax.learn.update import Report, State, Update

__all__ = ["Learner", "MultiHead", "Predictor", "Report", "State", "Update"]
