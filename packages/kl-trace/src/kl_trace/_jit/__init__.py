"""A module that compiles itself when it is called, and again when it has changed."""
