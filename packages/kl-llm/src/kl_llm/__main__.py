"""`python -m kl_llm serve MODEL`, for a host that has no PyTorch."""

import sys

from kl_core import KernelLensError
from kl_llm._command import serve_command

if sys.argv[1:2] != ["serve"]:
    sys.exit("usage: python -m kl_llm serve MODEL [OPTION...]")
try:
    serve_command(sys.argv[2:], "python -m kl_llm serve")
except KernelLensError as error:
    sys.exit(str(error))
