"""The tape: what one run of `forward` did to memory."""
