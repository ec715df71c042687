"""`batched_switch`: a primitive that runs each branch on its own lanes."""
