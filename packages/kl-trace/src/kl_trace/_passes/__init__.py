"""The passes. Each takes a tape and gives a tape that leaves the same results, inputs and states."""
