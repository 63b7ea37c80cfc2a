"""The sinks, as the user declares them. Their writers are in `sinks`."""
