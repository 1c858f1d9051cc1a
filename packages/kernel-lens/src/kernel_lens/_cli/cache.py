"""`cache list` and `cache remove`."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from kernel_lens._cli.output import Json, format_bytes, print_json, print_table, reporting, say
from kl_core import cache_dir, cached_models, remove_cached

app = typer.Typer(help="List or remove the models in the cache.", no_args_is_help=True)


@app.command("list")
def list_models(as_json: Json = False) -> None:
    """List the compiled models."""
    with reporting(as_json):
        models = cached_models()
    if as_json:
        print_json([dataclasses.asdict(model) | {"path": str(model.path)} for model in models])
    elif not models:
        say(f"There is no model in {cache_dir()}.")
    else:
        rows = []
        for model in models:
            backends = ", ".join(model.backends)
            archs = ", ".join(model.archs)
            rows.append((model.name, backends, archs, format_bytes(model.size), model.problem or model.path))
        print_table(("Name", "Backends", "Archs", "Size", "Folder"), rows)


@app.command()
def remove(names: Annotated[list[str], typer.Argument(metavar="NAME...")], as_json: Json = False) -> None:
    """Remove compiled models by name."""
    removed = list(dict.fromkeys(names))
    with reporting(as_json):
        for name in removed:
            remove_cached(name)
            if not as_json:
                say(f"Removed {name}.")
    if as_json:
        print_json({"removed": removed})
