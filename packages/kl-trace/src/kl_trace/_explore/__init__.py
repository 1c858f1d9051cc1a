"""Traces a method across its range: across branches on sizes, and across reads on the host."""
