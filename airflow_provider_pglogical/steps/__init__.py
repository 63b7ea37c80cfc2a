"""The pipeline's steps, shared by the operators and the commands."""
