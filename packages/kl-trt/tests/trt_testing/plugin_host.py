"""Takes plugins through TensorRT's documented life cycle, with no TensorRT.

It calls by slot number and declares its own structs, so it shares no mistake with the plugins' headers.
"""

import ctypes as c
import operator

import numpy as np

from kl_core import DTYPES, DeviceArray

TYPES = {0: "float32", 1: "float16", 2: "int8", 3: "int32", 6: "float8_e4m3fn", 7: "bfloat16", 8: "int64"}
CODES = {name: code for code, name in TYPES.items()}
OPERATIONS = [
    *(operator.add, operator.mul, max, min, operator.sub, operator.eq, operator.lt, operator.floordiv),
    lambda a, b: -(-a // b),
]
POINTER, INT, TEXT, CHAR_FIELD, GUARD = c.c_void_p, c.c_int32, c.c_char_p, 6, 0xA5


class PluginFailure(Exception):
    pass


def struct(**fields):
    return type("Struct", (c.Structure,), {"_fields_": list(fields.items())})


Field = struct(name=TEXT, data=POINTER, type=INT, length=INT)
Fields = struct(count=INT, fields=c.POINTER(Field))
Exprs = struct(rank=INT, d=POINTER * 8)
Info = struct(kind=TEXT, major=INT, minor=INT)


def call(this, slot, result, *arguments):
    table = c.cast(this, c.POINTER(c.POINTER(POINTER)))[0]
    kinds = [INT if type(a) is int else type(a) if isinstance(a, c.c_size_t) else POINTER for a in arguments]
    return c.CFUNCTYPE(result, POINTER, *kinds)(table[slot])(this, *arguments)


def fields_of(texts):
    """As the older parsers pass text: with no terminator."""
    held = [c.create_string_buffer(text.encode() + b"#") for text in texts.values()]
    rows = [Field(name.encode(), c.addressof(d), CHAR_FIELD, len(d) - 2) for name, d in zip(texts, held, strict=True)]
    made = Fields(len(rows), (Field * len(rows))(*rows))
    made.held = held
    return made


class ExprBuilder:
    """An expression is a position in `values`."""

    def __init__(self, extent):
        self.values = [None]
        self._calls = (
            c.CFUNCTYPE(POINTER, POINTER, extent)(lambda _, value: self.add(value)),
            c.CFUNCTYPE(POINTER, POINTER, INT, POINTER, POINTER)(
                lambda _, op, a, b: self.add(int(OPERATIONS[op](self.values[a], self.values[b])))
            ),
        )
        self._table = (POINTER * 4)(None, None, *(c.cast(function, POINTER) for function in self._calls))
        self._inner = POINTER(c.addressof(self._table))
        self.object = (POINTER * 2)(None, c.addressof(self._inner))

    def add(self, value):
        self.values.append(value)
        return len(self.values) - 1

    def exprs(self, shapes):
        return (Exprs * len(shapes))(*(Exprs(len(shape), tuple(map(self.add, shape))) for shape in shapes))

    def shape(self, exprs):
        return tuple(self.values[exprs.d[axis]] for axis in range(exprs.rank))


class HostArray:
    """The reference driver's memory, with the interface of a `DeviceArray`."""

    def __init__(self, array):
        block = np.empty(array.nbytes + 256, np.uint8)
        start = -block.ctypes.data % 256
        self._array = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        self._array[...] = array
        self.address = block.ctypes.data + start

    def numpy(self):
        return self._array.copy()


class Host:
    """`api` is "v2" or "v3". Without `gpu`, the library must be on the reference driver."""

    lost_bytes = 0  # Of a V2 plugin's serialised form.

    def __init__(self, library, api, gpu=False):
        self.library, self.api = c.CDLL(str(library)), api
        self.library.kl_trt_take_failure.restype = TEXT
        self._place = DeviceArray.from_numpy if gpu else HostArray
        self._extent = c.c_int64 if api == "v3" else INT
        self._Dims = struct(rank=INT, d=self._extent * 8)
        self._Desc = struct(dims=self._Dims, type=INT, format=INT, scale=c.c_float)
        ranges = dict.fromkeys(("min", "max", "opt")[: 3 if api == "v3" else 2], self._Dims)
        self._Dynamic = struct(desc=self._Desc, **ranges)
        self.library.setLoggerFinder(None)
        entry = self.library.getCreators if api == "v3" else self.library.getPluginCreators
        entry.restype, count = c.POINTER(POINTER), INT()
        found = entry(c.byref(count))[: count.value]
        slots = (6, 7, 8) if api == "v3" else (1, 2, 7)
        self.creators = {tuple(call(one, slot, TEXT).decode() for slot in slots): one for one in found}

    def create(self, op_type, attributes):
        """A plugin as the parser makes it."""
        creator = self.creators[op_type, attributes["plugin_version"], attributes["plugin_namespace"]]
        wanted = call(creator, 5 if self.api == "v3" else 3, c.POINTER(Fields)).contents
        names = [field.name.decode() for field in wanted.fields[: wanted.count]]
        fields = fields_of({name: attributes[name] for name in names if name in attributes})
        return creator, call(creator, 4, POINTER, b"layer", c.byref(fields), *[0] * (self.api == "v3"))

    def output_shapes(self, plugin, shapes):
        builder = ExprBuilder(self._extent)
        given = builder.exprs(shapes)
        if self.api == "v2":
            count = call(plugin, 3, INT)
            made = [call(plugin, 25, Exprs, index, given, len(shapes), builder.object) for index in range(count)]
        else:
            build = call(plugin, 4, POINTER, 1)
            made = (Exprs * call(build, 8, INT))()
            self._check(call(build, 6, INT, given, len(shapes), None, 0, made, len(made), builder.object))
        return [builder.shape(exprs) for exprs in made]

    def run(self, op_type, attributes, arrays, in_builder=False):
        """Build, serialise, recreate and launch. A plugin `in_builder` is launched as it was made."""
        creator, first = self.create(op_type, attributes)
        plugin = call(first, 5 if self.api == "v3" else 14, POINTER)
        self._destroy(first)
        shapes, types = [array.shape for array in arrays], [CODES[array.dtype.name] for array in arrays]
        count = len(arrays)
        shapes += self.output_shapes(plugin, shapes)
        types += self._output_types(plugin, types, len(shapes) - count)
        descs = (self._Desc * len(shapes))(*map(self._desc, shapes, types))
        workspace = self._configure(plugin, descs, count)
        aliases = self._aliases(plugin, len(shapes) - count)
        if not in_builder:
            plugin = self._recreate(creator, plugin)
        try:
            return self._enqueue(plugin, descs, arrays, workspace, aliases)
        finally:
            self._destroy(plugin)

    def _check(self, status):
        if status:
            raise PluginFailure((self.library.kl_trt_take_failure() or b"no reason").decode())

    def _desc(self, shape, code):
        return self._Desc(self._Dims(len(shape), tuple(shape)), code, 0, 1.0)

    def _destroy(self, plugin):
        call(plugin, 3 if self.api == "v3" else 13, None)

    def _output_types(self, plugin, types, count):
        given, made = (INT * len(types))(*types), (INT * count)()
        if self.api == "v2":
            return [call(plugin, 19, INT, index, given, len(types)) for index in range(count)]
        self._check(call(call(plugin, 4, POINTER, 1), 5, INT, made, count, given, len(types)))
        return list(made)

    def _configure(self, plugin, descs, count):
        """Negotiates the formats, and gives the workspace's size."""
        dynamic = (self._Dynamic * len(descs))()
        for entry, desc in zip(dynamic, descs, strict=True):
            entry.desc, entry.min, entry.max = desc, desc.dims, desc.dims
        v3, outputs = self.api == "v3", len(descs) - count
        build = call(plugin, 4, POINTER, 1) if v3 else plugin
        for at in range(len(descs)):
            offered, desc, accepted = (dynamic, dynamic[at].desc, []) if v3 else (descs, descs[at], [])
            wanted = desc.type
            for desc.type, desc.format in [(code, layout) for code in range(9) for layout in range(3)]:
                if call(build, 7 if v3 else 26, c.c_bool, at, offered, count, outputs):
                    accepted.append((desc.type, desc.format))
            assert accepted == [(wanted, 0)]
            desc.type, desc.format = wanted, 0
        both = (dynamic, count, c.byref(dynamic[count]), outputs)
        if v3:
            self._check(call(build, 4, INT, *both))
            assert call(build, 11, INT) == 0
            return call(build, 9, c.c_size_t, *both)
        call(plugin, 27, None, *both)
        return call(plugin, 28, c.c_size_t, descs, count, c.byref(descs[count]), outputs)

    def _aliases(self, plugin, outputs):
        build = call(plugin, 4, POINTER, 1) if self.api == "v3" else None
        if build is None or call(build, 1, Info).major < 2:
            return [-1] * outputs
        return [call(build, 15, INT, index) for index in range(outputs)]

    def _recreate(self, creator, plugin):
        if self.api == "v2":
            data = c.create_string_buffer(call(plugin, 11, c.c_size_t))
            call(plugin, 12, None, data)
            self._destroy(plugin)
            made = call(creator, 5, POINTER, b"other", data, c.c_size_t(len(data) - self.lost_bytes))
            self._check(call(made, 7, INT))
            call(made, 23, None, None, None, None)
            return made
        stored = call(call(plugin, 4, POINTER, 2), 8, c.POINTER(Fields)).contents
        texts = {f.name.decode(): c.string_at(f.data, f.length).decode() for f in stored.fields[: stored.count]}
        self._destroy(plugin)
        made = call(creator, 4, POINTER, b"other", c.byref(fields_of(texts)), 1)
        attached = call(call(made, 4, POINTER, 2), 7, POINTER, None)
        self._destroy(made)
        return attached

    def _enqueue(self, plugin, descs, arrays, workspace_bytes, aliases):
        count = len(arrays)
        inputs = [self._place(array) for array in arrays]
        outputs = [
            inputs[alias]
            if alias >= 0
            else self._place(np.full(desc.dims.d[: desc.dims.rank], 77, DTYPES[TYPES[desc.type]].numpy()))
            for alias, desc in zip(aliases, descs[count:], strict=True)
        ]
        workspace = self._place(np.full(workspace_bytes + 512, GUARD, np.uint8))
        reads, writes = ((POINTER * len(side))(*(array.address for array in side)) for side in (inputs, outputs))
        # Nothing promises that a workspace is aligned.
        arguments = (descs, c.byref(descs[count]), reads, writes, POINTER(workspace.address + 1), None)
        if self.api == "v2":
            self._check(call(plugin, 29, INT, *arguments))
        else:
            runtime = call(plugin, 4, POINTER, 2)
            self._check(call(runtime, 4, INT, 0))
            self._check(call(runtime, 5, INT, descs, count, c.byref(descs[count]), len(outputs)))
            self._check(call(runtime, 6, INT, *arguments))
        assert (workspace.numpy()[workspace_bytes + 1 :] == GUARD).all(), "the plugin wrote past its workspace"
        for position, (given, placed) in enumerate(zip(arrays, inputs, strict=True)):
            if position not in aliases and (now := placed.numpy()).tobytes() != given.tobytes():
                given[...] = now  # A plugin may write over an input that another plugin made.
        return [array.numpy() for array in outputs]
