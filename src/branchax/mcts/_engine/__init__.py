"""How trees are stored and grown."""
