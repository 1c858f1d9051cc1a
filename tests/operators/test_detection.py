"""torchvision's `nms` compiles with no replacement, and gives its indices in its order."""

import importlib.util
import math

import numpy as np
import pytest
import torch

import kernel_lens as kl
from support import both_backends, check, compile_function


def greedy(boxes, scores, threshold):
    """The definition, one box at a time."""
    corners, kept = boxes.cpu().numpy(), []
    areas = (corners[:, 2:] - corners[:, :2]).prod(1)
    with np.errstate(invalid="ignore"):
        for at in scores.argsort(descending=True, stable=True).tolist():
            sides = np.minimum(corners[kept, 2:], corners[at, 2:]) - np.maximum(corners[kept, :2], corners[at, :2])
            shared = sides.clip(min=0).prod(1)
            if not (shared / (areas[kept] + areas[at] - shared) > np.float32(threshold)).any():
                kept.append(at)
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


@pytest.fixture
def nms(monkeypatch):
    """torchvision's operator. Where that package is missing, it is declared here as torchvision declares it."""
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")
    if importlib.util.find_spec("torchvision"):
        yield importlib.import_module("torchvision.ops").nms
        return
    with torch.library._scoped_library("torchvision", "FRAGMENT") as operators:
        operators.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        operators.impl("nms", greedy, "CPU")
        yield lambda *arguments: torch.ops.torchvision.nms(*arguments)


def candidates(count, dtype=torch.float32, extent=60):
    """Boxes with whole corners, so that no rounding decides their fate, and scores with many ties."""
    corners = torch.randint(0, extent, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(5, 25, (count, 2))], 1)
    return [boxes.to(dtype), torch.rand(count).round(decimals=1).to(dtype)]


def up_to(most, least=0):
    axes = {0: torch.export.Dim("boxes", min=least, max=most)}
    return {"dynamic_shapes": (axes, axes)}


@both_backends
def test_any_number_of_boxes(nms, backend):
    compiled = compile_function(lambda *given: nms(*given, 0.25), candidates(40), backend, **up_to(200, 2))
    for count in (2, 64, 150):
        check(compiled, lambda *given: greedy(*given, 0.25), candidates(count), backend)


@both_backends
@pytest.mark.slow
def test_a_chain_in_which_each_box_decides_the_next(nms, backend):
    """Boxes with a NaN or with no area overlap nothing, and a NaN is the best score."""
    left = torch.arange(131, dtype=torch.float64)[:, None] + 1e8  # In float32, each box would be a point.
    boxes = torch.cat([left, left * 0, left + 3, left * 0 + 1], 1)
    scores = -left[:, 0]
    boxes[100, 0], boxes[110:112], scores[120] = math.nan, 0, math.nan
    compiled = compile_function(lambda *given: nms(*given, 0.4), [boxes, scores], backend)
    check(compiled, lambda *given: greedy(*given, 0.4), [boxes, scores], backend)
    assert greedy(boxes, scores, 0.4)[:4].tolist() == [120, 0, 2, 4]


@both_backends
@pytest.mark.slow
def test_boxes_that_a_mask_selects_and_whose_survivors_are_used(nms, backend):
    def detect_with(suppress):
        def detect(boxes, scores):
            likely = scores > 0.35
            return boxes[likely][suppress(boxes[likely], scores[likely], 0.25)[:20]]

        return detect

    compiled = compile_function(detect_with(nms), candidates(90), backend)
    boxes, scores = candidates(90)
    for given in (scores, scores * 0, torch.eye(90)[7]):
        check(compiled, detect_with(greedy), [boxes, given], backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_form_that_runs_while_compiling(dtype):
    import kl_trace._operators  # noqa: F401 (it defines the operator)

    boxes, _ = candidates(600, dtype, extent=200)
    found = torch.ops.kernel_lens.non_maximum_suppression(boxes, 0.25).nonzero()[:, 0]
    assert torch.equal(found, greedy(boxes, torch.zeros(600), 0.25))


def test_boxes_of_another_shape_are_refused(nms):
    with pytest.raises(kl.TraceError, match=r"the shape of the boxes is \[9, 5\], and must be \[9, 4\]"):
        compile_function(lambda *given: nms(*given, 0.5), [torch.rand(9, 5), torch.rand(9)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_thousands_of_boxes_against_torchvision(dtype, nms):
    pytest.importorskip("torchvision")

    def forward(boxes, scores):
        return nms(boxes, scores, 0.3)

    compiled = compile_function(forward, candidates(9001, dtype, 1000), "onnx")
    for _ in range(4):  # The later calls are replays, and a race between programs would show in some.
        check(compiled, forward, candidates(9001, dtype, 1000), "onnx")


@pytest.mark.gpu
def test_batched_nms_against_torchvision(monkeypatch):
    ops = pytest.importorskip("torchvision.ops")
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")

    def forward(boxes, scores):
        return ops.batched_nms(boxes, scores, boxes[:, 2].long() % 3, 0.3)

    compiled = compile_function(forward, candidates(300), "onnx", **up_to(1000, 2))
    for count in (2, 300, 999):
        check(compiled, forward, candidates(count), "onnx")
