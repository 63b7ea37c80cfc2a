"""Destinations, each behind the interface in `base`."""
