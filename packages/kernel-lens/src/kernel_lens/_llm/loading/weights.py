"""Loads a checkpoint's weights, and refuses one whose weights do not match its model.

`transformers` and PEFT would leave such weights random, and only warn.
"""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Collection
from typing import Any

from transformers import AutoModelForCausalLM

from kernel_lens._llm.loading.files import loading
from kernel_lens._llm.loading.packed_checkpoint import is_packed, load_packed
from kl_core import UsageError

# What torch.compile and DistributedDataParallel add to the names of a module that is saved while wrapped in them.
_WRAPPERS = r"^module\.(?:_orig_mod\.)?|_orig_mod\.(?:module\.)?"
# Constants that older releases saved, and that models now compute.
_OLD_BUFFERS = re.compile(r"\.(masked_bias|(attn|attention)\.bias|causal_mask|inv_freq|position_ids|embed_positions)$")
_NAMES_SHOWN = 3


def load_model(source: str, config: Any, **options: Any) -> Any:
    """The causal model of a checkpoint. `options` are those of `from_pretrained`."""
    options |= {"trust_remote_code": False, "use_kernels": False}  # Either would run code from the Hub.
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    load: Any = AutoModelForCausalLM.from_pretrained  # Its annotations leave out the report that it also returns.
    with loading(source, "weights"):
        if is_packed(config):
            model, report = load_packed(source, config, **options)
        else:
            model, report = load(source, **options)
            if any(re.search(_WRAPPERS, name) for name in report["unexpected_keys"]):
                del model
                model, report = load(source, key_mapping={_WRAPPERS: ""}, **options)
    if report["mismatched_keys"]:
        name, saved, needed = min(report["mismatched_keys"])
        raise UsageError(
            f"{name} has the shape {tuple(saved)} in the weights of {source}, and {tuple(needed)} by its config.json.",
            "Use the config.json that was saved with these weights.",
        )
    if report["missing_keys"]:
        raise _unmatched(source, "config.json", report["missing_keys"], report["unexpected_keys"])
    if unused := [name for name in report["unexpected_keys"] if _is_part_of(model, name)]:
        raise _unmatched(source, "config.json", (), unused)
    return model


def add_adapter(model: Any, source: str) -> Any:
    """The model with the PEFT adapter of a checkpoint."""
    if importlib.util.find_spec("peft") is None:
        raise UsageError(f"{source} is an adapter, which needs the package peft.", "pip install peft")
    from peft import PeftModel

    with loading(source, "adapter"):
        adapted = PeftModel.from_pretrained(model, source, torch_device="cpu")
        report = adapted.load_adapter(source, "default", torch_device="cpu")  # Only this call says what matched.
    if report.missing_keys or report.unexpected_keys:
        raise _unmatched(source, "adapter_config.json", report.missing_keys, report.unexpected_keys)
    return adapted.eval()


def _is_part_of(model: Any, name: str) -> bool:
    """Whether an unused weight lies in one of the model's own modules, as a layer or a bias that it lacks does.

    Separate parts, such as a vision tower or a value head, do not change its logits.
    """
    if _OLD_BUFFERS.search(name):
        return False
    outermost = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    return any(outermost in dict(owner.named_children()) for owner in (model, model.base_model))


def _unmatched(source: str, config_file: str, missing: Collection[str], unused: Collection[str]) -> UsageError:
    faults = []
    if missing:
        faults.append(f"they lack {_some_of(missing)}")
    if unused:
        faults.append(f"the model has no place for {_some_of(unused)}")
    return UsageError(
        f"The weights of {source} do not match its {config_file}: {', and '.join(faults)}.",
        f"Save the whole model again with save_pretrained, which writes a {config_file} that fits. If this is meant, "
        "load it in Python, and give it to kernel_lens.compile_causal_lm.",
    )


def _some_of(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"
