"""The `kernel-lens` command."""

from __future__ import annotations

import typer

from kernel_lens._cli import cache, generate, host, inspect, models, serve

app = typer.Typer(
    help="Compile PyTorch modules with Triton kernels for ONNX Runtime and TensorRT, and look inside the result.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    host.doctor,
    host.backends,
    models.compile,
    generate.generate,
    inspect.inspect,
    models.verify,
    models.bench,
    models.export,
    models.refit,
):
    app.command()(command)
app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    serve.serve
)
app.add_typer(cache.app, name="cache")


def main() -> None:
    """Run the command line."""
    app(prog_name="kernel-lens")
