"""The weights of a bundle: their file, and how each is made from the tensors of the `state_dict`."""
