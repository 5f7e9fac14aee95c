"""Generates python/ringway/methods.py and docs/methods.md. target/rpc/method.h has the input."""
