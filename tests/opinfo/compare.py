"""Decides whether a sample's results are eager's."""

import torch

# Relative to an element plus the median element, so that one large number hides no other.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_FLOOR = 1e-6
_ORDERINGS = {"argsort", "kthvalue", "mode", "sort", "topk"}


def eager(sample, inputs, device="cpu", dtype=None):
    """The results on the CPU, or None if PyTorch rejects these inputs."""
    moved = [tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True) for tensor in inputs]
    try:
        return [result.cpu() for result in sample(*moved)]
    except (RuntimeError, ValueError, IndexError, TypeError):
        return None


def difference(sample, inputs, found, expected, device):
    """What is wrong with `found`, or None. An element may also be that of eager in float64, or on `device`."""
    kinds = [[(result.dtype, tuple(result.shape)) for result in results] for results in (found, expected)]
    if kinds[0] != kinds[1] and device != "cpu":
        expected = eager(sample, inputs, device) or expected
        kinds[1] = [(result.dtype, tuple(result.shape)) for result in expected]
    if kinds[0] != kinds[1]:
        return f"gives {kinds[0]}, not {kinds[1]}"
    for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        wrong = ~_close(ours, theirs)
        if sample.info.name in _ORDERINGS and _differ_in_ties(inputs[0], ours, theirs):
            continue
        if wrong.any() and (exact := _part(eager(sample, inputs, dtype=torch.float64), at, ours)) is not None:
            wrong &= ~_close(ours, exact.to(ours.dtype)) & ~_as_near(ours, theirs, exact)
            if wrong.any() and ours.is_floating_point():
                wrong &= ~((ours.double() - exact).abs() <= _rounding_noise(sample, inputs, at, exact))
        if wrong.any() and device != "cpu" and (there := _part(eager(sample, inputs, device), at, ours)) is not None:
            wrong &= ~_close(ours, there)
        if wrong.any():
            shown = f"{ours[wrong][:3].tolist()} for {theirs[wrong][:3].tolist()}"
            return f"result {at} has {int(wrong.sum())} of {wrong.numel()} wrong: {shown}"
    return None


def _differ_in_ties(keys, *indices):
    """Whether both are indices that pick the same keys along some axis. Equal keys have no set order."""
    for axis in range(keys.ndim) if indices[0].dtype == torch.int64 and indices[0].numel() else ():
        ours, theirs = (index if index.ndim == keys.ndim else index.unsqueeze(axis) for index in indices)
        fits = all(ours.shape[other] == keys.shape[other] for other in range(keys.ndim) if other != axis)
        if fits and ours.min() >= 0 and max(ours.max(), theirs.max()) < keys.shape[axis]:
            repeats = (ours.sort(axis).values.diff(dim=axis) == 0).any()
            if not repeats and torch.allclose(keys.gather(axis, ours), keys.gather(axis, theirs), 0, 0, equal_nan=True):
                return True
    return False


def _part(results, at, like):
    return results[at] if results and results[at].shape == like.shape else None


def _close(ours, theirs):
    if not theirs.is_floating_point():
        return ours == theirs
    tolerance, finite = _TOLERANCES[ours.dtype], theirs[theirs.isfinite()].double().abs()
    typical = finite.median().item() if finite.numel() else 0
    return torch.isclose(ours.double(), theirs.double(), tolerance, tolerance * typical + _FLOOR, equal_nan=True)


def _as_near(ours, theirs, exact):
    """Where digits cancel, eager's own error is the measure."""
    error = (theirs.double() - exact.double()).abs()
    return ((ours.double() - exact.double()).abs() <= 2 * error) & error.isfinite() & ours.is_floating_point()


def _rounding_noise(sample, inputs, at, exact):
    """How far each exact element moves when the inputs move by a few float32 roundings, as a sum's terms do."""
    generator, noise = torch.Generator().manual_seed(0), torch.zeros_like(exact, dtype=torch.float64)

    def nudged(tensor):
        return tensor.double() * (1 + 2e-7 * torch.randn(tensor.shape, generator=generator, dtype=torch.float64))

    for _ in range(4):
        results = eager(sample, [nudged(one) if one.is_floating_point() else one for one in inputs])
        if (moved := _part(results, at, exact)) is not None:
            noise = noise.fmax((moved - exact).abs())
    is_a_jump = noise > 1e-6 * exact.nan_to_num(0, 0, 0).abs().max()
    return noise.masked_fill(is_a_jump, 0)
