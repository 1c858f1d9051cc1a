"""Keeps the user's kernels within the shared memory of every GPU that accepts their cubins, or says where not."""

from __future__ import annotations

from collections.abc import Iterable

from kl_core import KernelSpec, logger
from kl_trace._kernels.archs import cards_that_run
from kl_trace._kernels.compiler import Compiled, Compiler
from kl_trace._kernels.launch_group import LaunchGroup


def rule_out_oversized_configs(compiler: Compiler, groups: Iterable[LaunchGroup]) -> bool:
    """Add to `compiler.oversized`, and say whether that grew. The next trace then chooses other configs."""
    known = len(compiler.oversized)
    for group in groups:
        for _, binding in group.members:
            compiled = compiler.result(binding)
            if isinstance(compiled, Compiled) and compiled.metadata.shared > binding.arch.shared_bytes:
                for choice in binding.call.choices:
                    if choice.candidates > 1 and (choice.tuner, choice.config) not in compiler.oversized:
                        compiler.oversized.append((choice.tuner, choice.config))
    return len(compiler.oversized) > known


def report_cards_left_out(specs: Iterable[KernelSpec]) -> None:
    """Warn of each kernel that needs more shared memory than some GPU has which would take its cubin."""
    needs: dict[str, int] = {}
    left_out: dict[str, dict[str, str]] = {}
    for spec in specs:
        for binary in (variant.binary for variant in spec.variants):
            for arch, card in cards_that_run(binary.arch).items():
                if binary.shared_bytes > card.shared_bytes:
                    needs[spec.name] = max(needs.get(spec.name, 0), binary.shared_bytes)
                    left_out.setdefault(spec.name, {})[arch] = card.names
    for kernel, cards in left_out.items():
        logger.warning(
            "Kernel %r needs %d bytes of shared memory, so the model cannot run on %s. "
            "To serve those too, give the kernel smaller blocks or a lower num_stages.",
            kernel,
            needs[kernel],
            " or ".join(f"{arch} ({names})" for arch, names in cards.items()),
        )
