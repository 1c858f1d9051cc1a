"""MODULE BUNDLE...: loads each bundle's plugins into a real registry, and prints what they answer."""

import importlib
import json
import sys
from pathlib import Path

from kl_core import Bundle
from kl_trt._engine.parts import Parts
from kl_trt._engine.plugins import load_plugins
from kl_trt._runtime import api_of


def query(trt, op_type, namespace):
    registry = trt.get_plugin_registry()
    fields = trt.PluginFieldCollection([trt.PluginField("node", b"first", trt.PluginFieldType.CHAR)])
    if api_of(trt).name == "v2":
        plugin = registry.get_plugin_creator(op_type, "1", namespace).create_plugin("layer", fields)
        return [plugin.plugin_type, plugin.plugin_version, plugin.plugin_namespace, plugin.num_outputs]
    plugin = registry.get_creator(op_type, "1", namespace).create_plugin("layer", fields, trt.TensorRTPhase.BUILD)
    kinds = trt.PluginCapabilityType
    core, build, runtime = map(plugin.get_capability_interface, (kinds.CORE, kinds.BUILD, kinds.RUNTIME))
    assert isinstance(runtime, trt.IPluginV3OneRuntime)
    return [core.plugin_name, core.plugin_version, core.plugin_namespace, build.num_outputs]


def main(module, *paths):
    trt, answers = importlib.import_module(module), []
    bundles = [Bundle.open(Path(path)) for path in paths]
    for bundle in bundles:
        parts = Parts.of(bundle, api_of(trt))
        load_plugins(trt, bundle.file(parts.library), parts.namespace)
    for bundle in bundles:
        namespace = Parts.of(bundle, api_of(trt)).namespace
        registry = trt.get_plugin_registry()
        creators = registry.all_creators if api_of(trt).name == "v3" else registry.plugin_creator_list
        names = sorted(one.name for one in creators if getattr(one, "plugin_namespace", None) == namespace)
        answers += [query(trt, name, namespace) for name in names]
    print(json.dumps({"api": api_of(trt).name, "answers": answers}))


if __name__ == "__main__":
    main(*sys.argv[1:])
