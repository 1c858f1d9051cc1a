"""A cubin that needs more shared memory than the GPU has is passed over, or refused with its cause."""

import ctypes
import dataclasses

import pytest

import handmade
import kl_codegen
from kl_core import TRUE, BundleError, Expr

A10_BYTES, LARGE, SMALL = 101_376, 147_456, 65_536
IS_LONG = Expr.call("lt", 100, handmade.N)

# A driver that stands for an A10, and notes the shared memory of each launch.
ON_AN_A10 = """
static unsigned launched;

static int answer(int* out, int attribute, int) {
  *out = attribute == kl::kDeviceMajor ? 8 : attribute == kl::kDeviceMinor ? 6 : 101376;
  return 0;
}
static int note(const kl::LaunchConfig* config) { return launched = config->shared_bytes, 0; }
static int succeed() { return 0; }

static void* find(const char* name) {
  if (!strcmp(name, "cuDeviceGetAttribute")) return (void*)answer;
  return strcmp(name, "cuLaunchKernelEx") ? (void*)succeed : (void*)note;
}

KL_EXPORT const char* run(int op, kl::Int n, unsigned* shared_bytes) {
  static kl::Error error;
  kl_use_driver(find);
  kl::Shape input{1, {n}};
  kl::Plan planned;
  void* address = (void*)256;
  if (!kl::plan(*kOps[op], &input, planned, error) ||
      !kl::launch(*kOps[op], "node", planned, &address, &address, nullptr, nullptr, error))
    return error.text;
  *shared_bytes = launched;
  return nullptr;
}
"""


def spec_of(*variants):
    """Each variant is an architecture, its shared memory and its guard."""
    spec = handmade.spec()
    (base,) = spec.variants
    made = [
        dataclasses.replace(
            base, guard=guard, params=(), binary=dataclasses.replace(base.binary, arch=arch, shared_bytes=size)
        )
        for arch, size, guard in variants
    ]
    return dataclasses.replace(spec, variants=tuple(made))


# Each spec, and whether an A10 can launch it at a size of 200.
CASES = [
    (spec_of(("sm_80", LARGE, TRUE), ("sm_86", SMALL, IS_LONG)), True),
    (spec_of(("sm_80", LARGE, IS_LONG), ("sm_80", SMALL, TRUE)), True),
    (spec_of(("sm_80", LARGE, TRUE), ("sm_90", SMALL, TRUE)), False),
    (spec_of(("sm_80", LARGE, IS_LONG), ("sm_80", SMALL, Expr.call("le", handmade.N, 100))), False),
]


def test_the_plugin_takes_the_first_variant_that_fits(tmp_path):
    handmade.seal(tmp_path)
    specs = [spec for spec, _ in CASES]
    source = kl_codegen.tables_source(specs) + ON_AN_A10
    run = ctypes.CDLL(str(kl_codegen.build_library("test", source, kl_codegen.cubin_files(specs, tmp_path)))).run
    run.restype = ctypes.c_char_p
    for number, (_, launches) in enumerate(CASES):
        shared_bytes = ctypes.c_uint()
        error = run(number, ctypes.c_int64(200), ctypes.byref(shared_bytes))
        if launches:
            assert (error, shared_bytes.value) == (None, SMALL)
        else:
            assert b"needs 147456 bytes of shared memory" in error and b'arch="sm_86"' in error


@pytest.mark.parametrize(("spec", "launches"), CASES)
def test_a_runner_refuses_at_load_what_the_plugin_would_refuse_later(tmp_path, spec, launches):
    bundle = handmade.seal(tmp_path, kernels=(spec,), archs=("sm_80",))
    bundle.require_device("sm_80", 13000, 166_912)
    if launches:
        bundle.require_device("sm_86", 13000, A10_BYTES)
    else:
        with pytest.raises(BundleError, match=r"(?s)147,456 bytes.*101,376.*arch=\['sm_80', 'sm_86'\]"):
            bundle.require_device("sm_86", 13000, A10_BYTES)
