"""`python -m kernel_lens` is the `kernel-lens` command."""

from kernel_lens._cli import main

main()
