"""What the tracer's own tests share. It needs no backend and builds no plugin."""

import collections
import functools

import onnx
import onnx_ir
import torch

from comparing import Function, assert_matches, clones
from kl_core import GRAPH, Method
from kl_trace import Settings, running_on, trace_program
from kl_trace._capture.tracer import Tracer
from kl_trace._example.example import Example
from kl_trace._explore.stages import trace_stages
from kl_trace._interpreter.tape import run_tape
from kl_trace._ir.operators import Goal
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.compiler import Compiler
from kl_trace._onnx.aten import can_lower
from kl_trace._onnx.placement import falls_to_the_cpu
from kl_trace._passes.decompose import Rehearsal, decompose_operators
from kl_trace._sizes.declare import declare
from kl_trace._sizes.shape_env import SizeEnv

DYNAMIC_MAX = 4096  # The default of `compile`.
GENERATING = Goal(generates=True, oldest_arch=90, runtime_has=can_lower)


def as_module(model):
    return model if isinstance(model, torch.nn.Module) else Function(model)


def write(model, inputs, folder, dynamic_shapes=None, optimize="auto"):
    """Write the model's graphs into `folder`. Gives the manifest of the example's."""
    methods = {"forward": Method(tuple(inputs), dynamic_shapes=dynamic_shapes)}
    settings = Settings("model", DYNAMIC_MAX, "sm_90", validate=False, optimize=optimize)
    return trace_program(as_module(model), methods, folder, settings)[0].manifest


def operators_in(folder):
    nodes = onnx.load(folder / GRAPH, load_external_data=False).graph.node
    return collections.Counter("launch" if node.domain else node.op_type for node in nodes)


def on_the_cpu(folder):
    return [node.op_type for node in onnx_ir.load(folder / GRAPH).graph if falls_to_the_cpu(node)]


class Recording:
    """The tape of one trace of a model."""

    def __init__(self, model, inputs, dynamic_shapes=None):
        example = Example(as_module(model), tuple(inputs))
        self._declared = declare(example.module, example, dynamic_shapes, DYNAMIC_MAX)
        compiler = Compiler(choose_archs("sm_90", example.device))
        self._tracer = Tracer(example, self._declared, compiler, functools.partial(Rehearsal, GENERATING))
        with torch.no_grad():
            self.tape = trace_stages(self._tracer, on_target=False, max_graphs=1).entries[0].branch.tape

    def decomposed(self, goal=GENERATING):
        """The tape after the first pass, and the conditions on the sizes that it needs."""
        env, guards = SizeEnv(self._tracer.symbols, self._declared, self._declared.example, exact=False), []
        return decompose_operators(self.tape, env, goal, guards.append), [str(guard.holds) for guard in guards]

    def check(self, reference, inputs):
        """The tape's results, and what it does to the inputs, are those of `reference`."""
        ours, theirs = clones(inputs), clones(inputs)
        sizes = {source.symbol: source.read([one.shape for one in inputs]) for source in self._declared.sources}
        with torch.no_grad(), running_on(torch.device("cpu")):
            found = run_tape(self.tape, ours, sizes, self._tracer.symbols.expr)
            assert_matches([found, ours], [reference(*theirs), theirs])
