"""What `compile_causal_lm` returns."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import Any

from kernel_lens._llm.genai import Compile, export_for_genai
from kl_core import LoadedModel, UsageError
from kl_llm import GENAI, LLM


class CompiledLLM(LLM):
    """A compiled language model that knows its PyTorch model, and so can compile that again in another form.

    The reference is weak, so it does not keep the PyTorch model alive.
    """

    def __init__(self, compiled: LoadedModel, source: Any, tokenizer: Any, compile: Compile) -> None:
        super().__init__(compiled)
        self._source = weakref.ref(source)
        self._tokenizer = tokenizer
        self._compile = compile
        self._has_new_weights = False

    def load_weights(self, weights: Any) -> None:
        super().load_weights(weights)
        self._has_new_weights = True

    def export(self, dir: str | os.PathLike[str], format: str = "bundle", **options: Any) -> Path:
        """Export it as `LLM.export` does. The format "onnxruntime-genai" compiles the model again, as one graph."""
        if format != GENAI:
            return super().export(dir, format, **options)
        if options:
            raise UsageError(f"The export for {GENAI} has no option {next(iter(options))}=.", "Leave it out.")
        if self._has_new_weights:
            raise UsageError(
                f"The export for {GENAI} compiles the PyTorch model again, and load_weights has not changed that.",
                "Load the new weights into the PyTorch model, and export what compile_causal_lm then returns.",
            )
        if (source := self._source()) is None:
            raise UsageError(
                f"The export for {GENAI} compiles the PyTorch model again, and that has been freed.",
                "Keep it in a variable until the export is done.",
            )
        return export_for_genai(source, self._tokenizer, self.config.max_length, self._compile, Path(dir))
