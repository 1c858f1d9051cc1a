"""One file for each family of operators: what it demands, how it decomposes and is generated, and what ONNX lacks.

Importing a family fills the registry, `kl_trace._ir.operators`. Each file here is imported, a new one too.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
