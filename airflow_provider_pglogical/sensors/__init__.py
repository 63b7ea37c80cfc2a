"""Sensors on the slot and on the sinks."""
