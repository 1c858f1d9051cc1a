"""Answers and notes what the model's code asks about its tensors' identity and layout."""
