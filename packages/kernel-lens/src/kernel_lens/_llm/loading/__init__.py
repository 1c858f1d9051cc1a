"""Loads a checkpoint from its files into a `transformers` model, with quantised weights still packed."""
