"""Throwaway servers and tools, for the tests and the demo."""
