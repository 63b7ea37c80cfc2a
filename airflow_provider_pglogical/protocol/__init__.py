"""LSNs, messages and startup parameters: pure functions of bytes."""
