"""How a node chooses its next child."""
