"""One operator per step, and the task group that wires them."""
