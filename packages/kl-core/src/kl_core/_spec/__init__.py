"""The data that describes a compiled model."""
