"""Lists what a trace puts in the place of functions of PyTorch and Python, for one call of `forward`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kl_trace._capture.python_state.snapshot import Snapshot
from kl_trace._capture.questions.asked import Asked
from kl_trace._capture.questions.contrary import Contrary
from kl_trace._capture.questions.identity import Identity
from kl_trace._capture.questions.layout import LayoutQuestions
from kl_trace._capture.recorder import Recorder
from kl_trace._capture.shims.compiler_output import refuse_tuned_launchers
from kl_trace._capture.shims.compiling import Answers
from kl_trace._capture.shims.eager_types import EagerTypes
from kl_trace._capture.shims.flex_attention import patch_flex_attention
from kl_trace._capture.shims.functions import Functions, patch_attention
from kl_trace._capture.shims.helion_kernels import patch_helion
from kl_trace._capture.shims.host_math import patch_host_math
from kl_trace._capture.shims.module_casts import patch_module_casts
from kl_trace._capture.shims.no_gpu import pretend_gpu, refuse_cuda_autocast
from kl_trace._capture.shims.numpy_sizes import patch_numpy
from kl_trace._capture.shims.other_names import OtherNames
from kl_trace._capture.shims.outside_world import OutsideWorld
from kl_trace._capture.shims.size_arguments import patch_norm_checks
from kl_trace._capture.shims.stock_encoder import patch_stock_encoder
from kl_trace._capture.shims.text import patch_text_of_sizes
from kl_trace._capture.shims.torchscript import patch_torchscript
from kl_trace._capture.shims.tracer_types import TracerTypes
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._kernels.archs import Arch


def install_shims(patches: Patches, recorder: Recorder, arch: Arch, *, pretend: bool) -> None:
    """Install the stand-ins for one trace.

    With `pretend`, the example is on the CPU, and the model's code is told of a GPU of this `arch`.
    """
    if pretend and not torch.cuda.is_available():
        pretend_gpu(patches, arch)
    if pretend:
        refuse_cuda_autocast(patches)
    patch_host_math(patches, recorder.env)
    patch_numpy(patches)
    patch_text_of_sizes(patches, recorder.env)
    patch_attention(patches, recorder.env)
    patch_flex_attention(patches, recorder)
    patch_helion(patches, recorder)
    patch_module_casts(patches, recorder)
    patch_stock_encoder(patches)
    patch_norm_checks(patches)
    patch_torchscript(patches)
    refuse_tuned_launchers(patches)
    patches.wrap(targets.FAKE_TOLIST, recorder.listed)
    patches.wrap(targets.FAKE_ERROR_LOG, lambda *_, **__: None)  # It raises what it logs.


@dataclass(frozen=True)
class Questions:
    """What answers the model's code, and notes its questions, across all calls of `forward` in one trace."""

    answers: Answers
    asked: Asked
    world: OutsideWorld
    contrary: Contrary | None


def watching(
    patches: Patches,
    recorder: Recorder,
    snapshot: Snapshot,
    inputs: Sequence[torch.Tensor],
    questions: Questions,
    *,
    pretend: bool,
) -> Functions:
    """Prepare the model's code for one call on `inputs`, and give the function mode for it.

    Each call of a PyTorch function may come from code that was not known to run, which is then prepared too.
    """
    layouts = LayoutQuestions(recorder, inputs, questions.asked, questions.contrary)
    layouts.install(patches)
    questions.world.install(patches)
    identity = Identity(recorder, inputs, questions.asked, patches)
    patches.callback(identity.finish)
    eager_types = EagerTypes(patches)
    tracer_types = TracerTypes(patches, questions.answers)
    other_names = OtherNames(patches, snapshot)

    def serve() -> None:
        eager_types.serve(snapshot.code)
        tracer_types.serve(snapshot.code)
        identity.serve(snapshot.functions)
        other_names.serve()

    def watch() -> None:
        if new := snapshot.watch_callers():
            serve()
            for frame in new:
                identity.suspect(frame)

    serve()
    return Functions(recorder, identity, layouts, watch, pretend=pretend)
