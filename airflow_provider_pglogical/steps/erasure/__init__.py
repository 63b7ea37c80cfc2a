"""The parts of `steps.erase`: what to look for, where, and what to say of it."""
