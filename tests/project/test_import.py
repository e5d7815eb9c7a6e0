"""Importing nnkit changes no table or setting of another library."""

import json

import pytest

from tests.support import python

pytestmark = pytest.mark.slow

# Prints each global of another library that the import binds anew or, if it is a container, changes.
_CHANGES = """
import json, os, sys, types, warnings
import filelock, jax, jax.custom_batching, jax.export, jax.extend.core, numpy, optax
import onnx.reference, onnx_ir.passes.common, rich.console, safetensors.numpy

def contents(value):
    if isinstance(value, dict):
        return {id(key): id(item) for key, item in value.items() if not is_ours(key)}
    return sorted(map(id, value)) if isinstance(value, list | set) else None

def is_ours(key):  # a pytree class
    return isinstance(key, type) and key.__module__.startswith("nnkit.")

def snapshot(names):
    found = {
        f"{name}.{key}": (id(value), contents(value))
        for name in names
        for key, value in vars(sys.modules[name]).items()
        if not key.startswith("__") and not isinstance(value, types.ModuleType)
    }
    return found | {
        "jax.config": dict(jax.config.values),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "os.environ": dict(os.environ),
        "warnings.filters": list(warnings.filters),
    }

skipped = {"__main__", *sys.stdlib_module_names}
names = [name for name in sys.modules if name.partition(".")[0] not in skipped]
before = snapshot(names)
import nnkit, nnkit.export.onnx.writer
exec(sys.argv[1])
after = snapshot(names)
print(json.dumps([key for key in before | after if before.get(key) != after.get(key)]))
"""


def changes(further_code=""):
    return json.loads(python("-c", _CHANGES, further_code))


def test_importing_nnkit_writes_to_no_other_library():
    assert changes() == []


def test_a_write_to_a_table_would_be_found():
    write = "jax.interpreters.ad.primitive_jvps[jax.extend.core.Primitive('new')] = print"
    assert "jax.interpreters.ad.primitive_jvps" in changes(write)
