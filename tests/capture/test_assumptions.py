"""What a trace takes for granted of its inputs is checked in each call: identity, layout and type."""

import itertools
import operator
from operator import is_

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import kernel_lens as kl
from comparing import Function, assert_matches
from kernels import scaled
from support import both_backends, check, compile_function, device_of
from tracing import Recording, write


def assumed(function, inputs, folder, **options):
    manifest = write(function, inputs, folder, **options)
    return {(one.kind, *one.inputs) for one in manifest.signature.assumptions}


def is_same(first, second):
    return first is second


def in_a_loop(*tensors):
    try:
        return any(a is not b for a, b in itertools.pairwise(tensors))
    finally:
        tensors = None


HIDDEN = {}
exec("def ask(a, b):\n    a.sum()\n    return a is b", HIDDEN)

IDENTITY = {
    "is": ("distinct", lambda q, k: q is k),
    "after a choice": ("distinct", lambda q, k: q is (k if q.ndim else None)),
    "helper": ("distinct", lambda q, k: is_same(q.float(), k)),
    "generator": ("distinct", lambda q, k: in_a_loop(q, k)),
    "unnamed function": ("distinct", lambda q, k: globals()["hidden".upper()]["ask"](q, k)),
    "operator": ("distinct", lambda q, k: operator.is_not(q, k)),
    "imported": ("distinct", lambda q, k: is_(q, k)),
    "id": ("distinct", lambda q, k: id(q) == id(k)),
    "set": ("distinct", lambda q, k: len({q, k}) == 1),
    "data_ptr": ("separate", lambda q, k: q[1:].data_ptr() != k.data_ptr()),
    "is_set_to": ("separate", lambda q, k: q.is_set_to(k)),
    "storage": ("separate", lambda q, k: q.untyped_storage().data_ptr() == k.untyped_storage().data_ptr()),
    "storage object": ("separate", lambda q, k: q.untyped_storage() is k.untyped_storage()),
}


@pytest.mark.parametrize("name", IDENTITY)
def test_each_question_about_identity_is_noted(name, tmp_path):
    kind, question = IDENTITY[name]
    code = is_same.__code__

    def forward(q, other, k):
        return q * 2 if question(q, k) else q + k + other

    inputs = [torch.randn(3) for _ in range(3)]
    assert assumed(forward, inputs, tmp_path) == {(kind, 0, 2)}
    Recording(forward, inputs).check(forward, inputs)
    assert is_same.__code__ is code and is_ is operator.is_


@both_backends
def test_one_tensor_twice_is_refused_only_where_the_model_asks(backend):
    def forward(q, k, v):
        return q * 2 if q is k else q + k + v

    x, y, z = torch.randn(3, 4, device=device_of(backend))
    compiled = compile_function(forward, [x, y, z], backend)
    for _ in range(3):  # Later calls skip other checks.
        assert_matches(compiled(x, y, x), forward(x, y, x))
        with pytest.raises(kl.InputError, match=r"are one tensor.*test_assumptions\.py:\d+"):
            compiled(x, x, z)
    with pytest.raises(kl.InputError, match="are one tensor"):
        compiled.bind((x, x, z))


def test_a_question_after_a_read_on_the_host_counts_too():
    def forward(q, k):
        return (q * 2 if q is k else q + k + 1) if q.sum() > 0 else q - 1

    x = torch.ones(3)
    compiled = compile_function(forward, [x, x + 1])
    check(compiled, forward, [x, x + 2])
    with pytest.raises(kl.InputError, match="are one tensor"):
        compiled(x, x)


def test_inputs_may_be_shared_as_in_an_example_that_was_shown_to_give_the_same():
    def forward(q, k):
        return q * 2 if q is k else q + k

    x = torch.randn(3)
    compiled = kl.compile(Function(forward), (x, x), backends="reference")
    assert_matches([compiled(x, x), compiled(x, x + 1)], [x * 2, x * 2 + 1])


def test_the_attention_layer_takes_one_tensor_three_times():
    layer, x = torch.nn.MultiheadAttention(4, 2, batch_first=True).eval(), torch.randn(1, 3, 4)
    compiled = kl.compile(layer, (x, x + 1, x + 2), backends="reference", optimize=False)
    assert_matches(compiled(x, x, x), [result.detach() for result in layer(x, x, x)])


@triton.jit
def copy_rows(x, out, row_stride, column_stride, COLUMNS: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    tl.store(out + row * COLUMNS + columns, tl.load(x + row * row_stride + columns * column_stride))


def with_strides(x):
    out = x.new_empty(x.shape)
    copy_rows[(x.shape[0],)](x, out, x.stride(0), x.stride(1), x.shape[1])
    return out


def with_named_strides(x):
    out, (rows, columns) = x.new_empty(x.shape), x.stride()
    copy_rows[(x.shape[0],)](x, out, rows * 1, columns, x.shape[1])
    return out


def asserting(x):
    assert x.is_contiguous()
    if x.stride(1) != 1:
        raise ValueError("the rows have gaps")
    return x * 2


CANNOT_TELL = {
    "strides of a launch": with_strides,
    "strides in variables": with_named_strides,
    "assert": asserting,
    "copy if needed": lambda x: scaled(x if x.is_contiguous() else x.contiguous()),
    "clone if needed": lambda x: (x if x.stride(-1) == 1 and x.data_ptr() % 16 == 0 else x.clone()) * 2,
    "reshape": lambda x: x.reshape(-1) * 2,
    "a product's strides": lambda x: x * (x @ x.t()).stride(0),
}
CAN_TELL = {
    "is_contiguous": lambda x: x + 1 if x.is_contiguous() else x - 1,
    "of a view": lambda x: x + 1 if x.t().is_contiguous() else x - 1,
    "of a result": lambda x: x + 1 if (x * 2).relu().is_contiguous() else x - 1,
    "stride as a value": lambda x: x * x.stride(0),
    "stride in a test": lambda x: x + 1 if x.stride(0) == 1 else x - 1,
    "stride as a divisor": lambda x: x + 1 if 6 % x.stride(0) else x - 1,
    "stride in a shift": lambda x: x + 1 if (1 << x.stride(0)) > 8 else x - 1,
    "strides in a test": lambda x: x + 1 if x.stride() == (4, 1) else x - 1,
    "after an assert": lambda x: asserting(x) * x.stride(0),
    "argument of a kernel": lambda x: scaled(x, 2.0 if x.is_contiguous() else 3.0),
    "as_strided": lambda x: x.as_strided((2, 2), (1, 2)) * 2,
    "update of what may be a copy": lambda x: x.contiguous().mul_(2) + x,
    "update of what may be a view": lambda x: x.flatten().add_(1) * 2,
    "contiguous gives itself": lambda x: x + 1 if x.contiguous() is x else x - 1,
}


@pytest.mark.parametrize("name", [*CANNOT_TELL, *CAN_TELL])
def test_the_layout_is_assumed_only_if_the_graph_depends_on_it(name, tmp_path):
    function = (CANNOT_TELL | CAN_TELL)[name]
    found = assumed(lambda other, x: (function(x), other * 2), [torch.randn(2, 4), torch.randn(2, 4)], tmp_path)
    assert found == ({("layout", 1)} if name in CAN_TELL else set())


@both_backends
def test_another_layout_is_refused_only_where_the_model_can_tell(backend):
    def forward(x, y):
        return with_strides(x), y + 1 if y.is_contiguous() else y - 1

    dense, transposed = torch.randn(4, 4, device=device_of(backend)), torch.randn(4, 4, device=device_of(backend)).t()
    compiled = compile_function(forward, [dense, dense + 1], backend)
    for _ in range(3):
        assert_matches(compiled(transposed, dense), (transposed, dense + 1))
        with pytest.raises(kl.InputError, match=r"does not lie in memory as the example did.*test_assumptions\.py:\d+"):
            compiled(dense, transposed)


def test_an_offset_that_the_graph_depends_on_is_checked():
    compiled = compile_function(lambda x: x + x.storage_offset() + 1, [torch.zeros(4)])
    assert compiled(torch.zeros(4)).tolist() == [1] * 4
    with pytest.raises(kl.InputError, match="does not lie in memory"):
        compiled(torch.zeros(8)[4:])


def is_returned_itself(x):
    view = x.t()
    return view.contiguous() is view


AT_SIZE_ONE = {
    "transposed": lambda x: x.t().is_contiguous(),
    "slice": lambda x: x[:, :2].is_contiguous(),
    "expanded": lambda x: torch.ones(1, 4, device=x.device).expand_as(x).is_contiguous(),
    "channels last": lambda x: x.view(1, -1, 2, 2).is_contiguous(memory_format=torch.channels_last),
    "stride": lambda x: x.t().contiguous().stride(1) == 4,
    "identity": is_returned_itself,
    "address": lambda x: x.t().reshape(-1).data_ptr() == x.data_ptr(),
}


@both_backends
@pytest.mark.parametrize("name", AT_SIZE_ONE)
def test_the_code_is_told_how_a_tensor_lies_at_a_size_of_one(backend, name):
    def forward(x):
        return x + 1 if AT_SIZE_ONE[name](x) else x - 1

    assert AT_SIZE_ONE[name](torch.zeros(1, 4)) and not AT_SIZE_ONE[name](torch.zeros(3, 4))
    shapes = ({0: torch.export.Dim("n", max=8)},)
    compiled = compile_function(forward, [torch.zeros(3, 4)], backend, dynamic_shapes=shapes)
    for rows in (1, 2, 8):
        check(compiled, forward, [torch.randn(rows, 4)], backend)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_copy_that_is_needless_at_a_size_of_one_costs_no_graph(rows):
    def forward(x):
        columns = x.t()
        return scaled(columns if columns.is_contiguous() else columns.contiguous())

    compiled = compile_function(forward, [torch.randn(rows, 4)], dynamic_shapes=({0: torch.export.Dim("n", max=8)},))
    assert len(compiled.graphs) == 1
    for other in (1, 5):
        check(compiled, lambda x: x.t() * 2, [torch.randn(other, 4)])


COPIES = {
    "reshape of a slice with a step": lambda x: x[:, ::3].reshape(-1),
    "channels last": lambda x: x.view(1, -1, 2, 2).contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", COPIES)
def test_an_update_of_what_is_a_view_only_at_a_size_of_one_is_refused_there(name):
    def forward(x):
        doubled = x * 2
        COPIES[name](doubled).add_(1)
        return doubled

    assert forward(torch.zeros(1, 4)).any() and not forward(torch.zeros(3, 4)).any()
    compiled = compile_function(forward, [torch.zeros(3, 4)], dynamic_shapes=({0: torch.export.Dim("n", max=8)},))
    check(compiled, forward, [torch.randn(2, 4)])
    with pytest.raises(kl.InputError, match="copies only at some sizes"):
        compiled(torch.zeros(1, 4))


class Clipping(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return result.clamp(-0.5, 0.5) if func in (torch.tanh, F.interpolate) else result


class OwnMethod(torch.Tensor):
    def tanh(self):
        return self * 0


class Dispatching(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return func(*args, **(kwargs or {})) * 0


class Marked(torch.Tensor):
    """It overrides nothing."""


@both_backends
def test_an_input_that_computes_in_its_own_way_is_refused(backend):
    x = torch.randn(4, device=device_of(backend))
    compiled = kl.compile(torch.tanh, (x.as_subclass(Marked),), backends=backend)
    for harmless in (x, x, x, torch.nn.Parameter(x), x.as_subclass(Marked)):
        assert_matches(compiled(harmless), x.tanh())
    for kind in (Clipping, OwnMethod, Dispatching):
        with pytest.raises(kl.InputError, match=f"is a {kind.__name__}, whose own"):
            compiled(x.as_subclass(kind))
        with pytest.raises(kl.UsageError, match=f"is a {kind.__name__}, whose own"):
            kl.compile(torch.tanh, (x.as_subclass(kind),), backends=backend)


@pytest.mark.parametrize("kind", [Clipping, Marked])
def test_a_weight_of_a_subclass_computes_as_in_eager(kind):
    weight = (torch.randn(1, 4, 4) * 3).as_subclass(kind)

    def forward(x):
        results = torch.tanh(weight) + x, F.interpolate(weight, 8) + x.sum(), x @ weight
        return list(results)

    Recording(forward, [torch.randn(1, 4, 4)]).check(
        lambda x: [result.as_subclass(torch.Tensor) for result in forward(x)], [torch.randn(1, 4, 4)]
    )


@pytest.mark.parametrize("kind", [OwnMethod, Dispatching])
def test_a_weight_whose_results_would_be_of_its_subclass_is_refused(kind):
    weight = torch.randn(4).as_subclass(kind)
    with pytest.raises(kl.TraceError, match=kind.__name__):
        Recording(lambda x: (x * weight).tanh(), [torch.randn(4)])


def test_an_attribute_of_an_input_is_refused_if_the_model_names_it():
    x = torch.ones(3)
    x.factor, x.unnamed_note = 3, ""
    Recording(lambda x: x * 2, [x]).check(lambda x: x * 2, [torch.randn(3)])
    with pytest.raises(kl.UsageError, match="has the attribute 'factor'"):
        Recording(lambda x: x * getattr(x, "factor", 1), [x])


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.tanh else result


class DoublingBelow(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.ops.aten.tanh.default else result


@pytest.mark.parametrize("mode", [Doubling, DoublingBelow])
def test_a_mode_is_compiled_inside_forward_and_refused_around_it(mode):
    def forward(x):
        with mode():
            return torch.tanh(x)

    x = torch.randn(3)
    with torch.device("cpu"):
        compiled = compile_function(forward, [x])
        assert_matches(compiled(x), x.tanh() * 2)
    with mode():
        with pytest.raises(kl.UsageError, match=mode.__name__):
            compile_function(torch.tanh, [x])
        with pytest.raises(kl.UsageError, match=mode.__name__):
            compiled(x)
