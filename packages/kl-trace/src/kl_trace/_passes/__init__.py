"""The passes. Each takes a tape and gives a tape that leaves the same results, inputs and states.

Every pass requires and ensures a tape that `verify_tape` accepts, and whose launches know what they write. No pass
changes its argument. A pass's own docstring says what else it requires and ensures.
"""
