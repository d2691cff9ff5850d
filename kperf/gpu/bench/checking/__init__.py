"""Checks that an implementation does what the reference does, on every call."""
