"""Writes each graph of a module into a bundle. `program.trace_program` is the place to start reading."""
