"""The loops of each kind of generated kernel."""
