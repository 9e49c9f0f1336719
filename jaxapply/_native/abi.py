"""The structures of XLA's `xla/ffi/api/c_api.h`, each up to the last field that is used."""

import re
from ctypes import Structure, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import jax

NEWEST = 0, 6
"""The newest version of that header that these structures have been checked against."""


def version() -> tuple[int, int]:
    """The version to speak to this XLA, which refuses it once it has become too old."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M\w+ (\d+)", header))
    if major != NEWEST[0]:
        raise RuntimeError(f"its FFI has the unknown version {major}.{minor}")
    return min((major, minor), NEWEST)


def struct(name: str, **fields: Any) -> Any:
    """A `ctypes` structure, whose fields know their offsets."""
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _xla(name: str, **fields: Any) -> Any:
    return struct(f"XLA_FFI_{name}", struct_size=c_size_t, extension_start=c_void_p, **fields)


Version = _xla("Api_Version", major_version=c_int32, minor_version=c_int32)
Metadata = struct("XLA_FFI_Metadata", struct_size=c_size_t, api_version=Version)
Extension = struct("XLA_FFI_InternalExtension", struct_size=c_size_t, type=c_int32, next=c_void_p)
MetadataExtension = struct(
    "XLA_FFI_Metadata_Extension", extension_base=Extension, metadata=c_void_p
)
METADATA_EXTENSION = 1

Buffer = _xla("Buffer", dtype=c_int32, data=c_void_p, rank=c_int64, dims=c_void_p)
Args = _xla("Args", size=c_int64, types=c_void_p, args=c_void_p)
Rets = _xla("Rets", size=c_int64, types=c_void_p, rets=c_void_p)
CallFrame = _xla("CallFrame", api=c_void_p, ctx=c_void_p, stage=c_int32, args=Args, rets=Rets)

Api = _xla(
    "Api",
    api_version=Version,
    internal_api=c_void_p,
    _unused=c_void_p * 2,
    XLA_FFI_Error_Destroy=c_void_p,
    _also_unused=c_void_p * 8,
    XLA_FFI_ThreadPool_Schedule=c_void_p,
    XLA_FFI_ThreadPool_NumThreads=c_void_p,
)
Error_Destroy = _xla("Error_Destroy_Args", error=c_void_p)
ThreadPool_Schedule = _xla("ThreadPool_Schedule_Args", ctx=c_void_p, task=c_void_p, data=c_void_p)
ThreadPool_NumThreads = _xla("ThreadPool_NumThreads_Args", ctx=c_void_p, num_threads=c_void_p)
