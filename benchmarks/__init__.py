"""Measurements. Each result is checked against the source."""
