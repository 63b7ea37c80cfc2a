"""The log: segments, bases, cuts, receipts and retention."""
