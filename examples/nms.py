"""Compiles a Triton kernel in place of a function that no trace can follow, such as a C++ extension.

The function here is a non-maximum suppression in NumPy. torchvision's own `nms` compiles as it is.
"""

import torch
import triton
import triton.language as tl

import kernel_lens as kl


@triton.jit
def suppress(boxes, keep, count, threshold, BLOCK: tl.constexpr):
    """One program holds all boxes, the best first. Each that survives removes the later ones that overlap it."""
    every = tl.arange(0, BLOCK)
    alive = every < count
    left, top = tl.load(boxes + 4 * every, alive, 0.0), tl.load(boxes + 4 * every + 1, alive, 0.0)
    right, bottom = tl.load(boxes + 4 * every + 2, alive, 0.0), tl.load(boxes + 4 * every + 3, alive, 0.0)
    areas = (right - left) * (bottom - top)
    for at in range(count):
        if tl.sum((alive & (every == at)).to(tl.int32)) > 0:
            x0, y0 = tl.load(boxes + 4 * at), tl.load(boxes + 4 * at + 1)
            x1, y1 = tl.load(boxes + 4 * at + 2), tl.load(boxes + 4 * at + 3)
            width = tl.maximum(tl.minimum(right, x1) - tl.maximum(left, x0), 0.0)
            shared = width * tl.maximum(tl.minimum(bottom, y1) - tl.maximum(top, y0), 0.0)
            union = (x1 - x0) * (y1 - y0) + areas - shared
            overlap = tl.div_rn(shared, union) if union.dtype == tl.float32 else shared / union  # Both round exactly.
            alive = alive & ~((every > at) & (overlap > threshold))
    tl.store(keep + every, alive.to(tl.int32), every < count)


def nms(boxes, scores, iou_threshold):
    """The indices of the boxes to keep, by falling score. It suits up to a few thousand boxes."""
    order, count = scores.argsort(descending=True, stable=True), boxes.shape[0]
    keep = torch.empty_like(order, dtype=torch.int32)
    block = max(1024, triton.next_power_of_2(count))
    boxes = boxes[order].to(torch.promote_types(boxes.dtype, torch.float32))
    suppress[(1,)](boxes.contiguous(), keep, count, iou_threshold, BLOCK=block, num_warps=8)
    return order[keep > 0]


def nms_on_the_host(boxes, scores, iou_threshold):
    """It loops over values on the host, which a trace cannot follow."""
    corners, kept = boxes.cpu().numpy(), []
    areas = (corners[:, 2:] - corners[:, :2]).prod(1)
    for at in (-scores.cpu().numpy()).argsort(kind="stable"):
        sides = corners[kept, 2:].clip(max=corners[at, 2:]) - corners[kept, :2].clip(min=corners[at, :2])
        shared = sides.clip(min=0).prod(1)
        if not (shared / (areas[at] + areas[kept] - shared) > iou_threshold).any():
            kept.append(at)
    return torch.tensor(kept, device=boxes.device)


def detect(boxes, scores):
    kept = nms_on_the_host(boxes, scores, 0.3)
    return boxes[kept], scores[kept]


def main():
    device, backend = ("cuda", "onnx") if torch.cuda.is_available() else ("cpu", "reference")

    def candidates(count):
        corners = torch.rand(count, 2, device=device)
        return torch.cat([corners, corners + 0.3], 1), torch.rand(count, device=device).round(decimals=1)

    torch.manual_seed(0)
    axes = {0: torch.export.Dim("boxes", min=2, max=1024)}
    compiled = kl.compile(
        detect, candidates(40), "detect", [backend], dynamic_shapes=(axes, axes), replacements={nms_on_the_host: nms}
    )
    for count in (2, 77):
        inputs = candidates(count)
        torch.testing.assert_close(found := compiled(*inputs), detect(*inputs), rtol=0, atol=0)
        print(f"{len(found[0])} of {count} boxes: matches the host's on {backend}")


if __name__ == "__main__":
    main()
