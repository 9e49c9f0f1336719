"""Compiles a loop, offers it to XLA as a custom call, and shares it among XLA's threads."""

import ctypes
import hashlib
import os
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import jax

from . import abi
from .ir import IrFunction, Value, module

# Helpers may start after the call has returned, so this lives on the heap until its last user goes.
_Job = abi.struct(
    "Job",
    **dict.fromkeys(("frame", "loop"), ctypes.c_void_p),
    **dict.fromkeys(("count", "chunk", "taken", "finished", "users"), ctypes.c_int64),
)
_ENDLESS = 2**56
_LOCK = threading.RLock()
_registered: set[str] = set()
_failures: list[str] = []


class Frame(IrFunction):
    """A function whose first parameter is a custom call's frame, which holds the buffers."""

    def operand(self, index: int) -> Value:
        operands = self.parameters[0].field(abi.CallFrame.args).field(abi.Args.args).load()
        return operands.at("ptr", index).load()

    def result(self, index: int) -> Value:
        results = self.parameters[0].field(abi.CallFrame.rets).field(abi.Rets.rets).load()
        return results.at("ptr", index).load()


def data(buffer: Value) -> Value:
    return buffer.field(abi.Buffer.data).load()


def length(buffer: Value, axis: Value | int = 0) -> Value:
    return buffer.field(abi.Buffer.dims).load().at("i64", axis).load("i64")


def size(buffer: Value) -> Value:
    f = buffer.function
    product = f.variable(f.integer(1))
    with f.each(0, buffer.field(abi.Buffer.rank).load("i64")) as axis:
        product.store(product.load("i64") * length(buffer, axis))
    return product.load("i64")


class Loop(Frame):
    """Code for the items from `start` to `stop` of a custom call's work."""

    def __init__(self) -> None:
        super().__init__("LOOP", "ptr", "i64", "i64")
        _, self.start, self.stop = self.parameters

    def register(
        self, count: Callable[[Frame], Value], grain: int = _ENDLESS, longest: int = _ENDLESS
    ) -> str:
        """The name of a custom call for `count` items, of which a `grain` is worth a thread.

        Each thread takes an equal share, in chunks of at most `longest` items.
        """
        handler = Frame("HANDLER", "ptr")
        _answer_metadata(handler)
        work = "ptr @LOOP", count(handler), handler.integer(grain), handler.integer(longest)
        handler.call("ptr", "jaxapply_run", *handler.parameters, *work)
        text = module(self, handler)
        # The name stands for the code, so it means the same in the persistent compilation cache.
        name = "jaxapply_" + hashlib.sha256(text.encode()).hexdigest()[:20]
        with _LOCK:
            if name not in _registered:
                text = text.replace("@LOOP", f"@{name}_loop").replace("@HANDLER", f"@{name}")
                address = _compiler()(text).get_function_address(name)
                capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address))
                jax.ffi.register_ffi_target(name, capsule, platform="cpu")
                _registered.add(name)
        return name


def available() -> bool:
    """Whether loops are on. Raises if this process turns out to be unable to run them."""
    if not _failures:
        _try_an_empty_loop()
    return not _failures


@cache
def _try_an_empty_loop() -> None:
    if os.name != "posix":
        raise RuntimeError("they need Linux or macOS")
    jax.devices("cpu")  # Until then, JAX would put off the registration and its errors.
    Loop().register(lambda f: f.integer(0))


def turn_off(error: Exception) -> None:
    """Makes no more loops in this process, and says why."""
    _failures.append(cause := f"{type(error).__name__}: {error}")
    if _failures[0] is cause:
        warnings.warn(
            f"jaxapply runs without its native loops on JAX {jax.__version__}, and so more "
            f"slowly ({cause}). Set JAXAPPLY_NATIVE=0 to silence this.",
            stacklevel=1,
        )


@cache
def has_half_conversions() -> bool:
    """Without these instructions, LLVM would call a library that the process may not have."""
    import llvmlite.binding as llvm  # type: ignore[import-untyped]

    return bool(llvm.get_host_cpu_features().get("f16c", True))  # Only x86 lists it.


@cache
def _compiler() -> Callable[[str], Any]:
    import llvmlite.binding as llvm

    llvm.check_jit_execution()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    options = llvm.create_pipeline_tuning_options(1)
    # The loops are written in vectors already, so these would only lengthen the compilation.
    options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = False

    def add(text: str) -> Any:
        code = llvm.parse_assembly(text)
        code.verify()
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(code, passes)
        engine.add_module(code)
        engine.finalize_object()
        return engine

    add(module(_run(), _work(), _help(), _release()))
    return add


def _answer_metadata(f: Frame) -> None:
    """XLA's first call is to ask for our version."""
    extension = f.parameters[0].field(abi.CallFrame.extension_start).load()
    with f.when(extension.apply("icmp ne", "null")):
        kind = extension.field(abi.Extension.type).load("i32")
        with f.when(kind.apply("icmp eq", abi.METADATA_EXTENSION)):
            metadata = extension.field(abi.MetadataExtension.metadata).load()
            version, (major, minor) = metadata.field(abi.Metadata.api_version), abi.version()
            version.field(abi.Version.major_version).store(f"i32 {major}")
            version.field(abi.Version.minor_version).store(f"i32 {minor}")
            f.do("ret ptr null")


def _run() -> IrFunction:
    f = IrFunction("jaxapply_run", "ptr", "ptr", "i64", "i64", "i64")
    frame, loop, count, grain, _ = f.parameters
    with f.when(count >= grain * 2):
        job = f.call("ptr", "malloc", f.integer(ctypes.sizeof(_Job)))
        with f.when(job.apply("icmp ne", "null")):
            _share(f, job)
            f.do("ret ptr null")
    f.call("ptr", loop, frame, f.integer(0), count)
    return f


def _share(f: IrFunction, job: Value) -> None:
    frame, loop, count, grain, longest = f.parameters
    context, pool = frame.field(abi.CallFrame.ctx).load(), f.variable(f.integer(1))
    _ask(f, frame, "ThreadPool_NumThreads", ctx=context, num_threads=pool)
    threads = pool.load("i64").intrinsic("umax", 1).intrinsic("umin", count // grain)
    # A multiple of 64 keeps the threads off one another's lines of cache.
    chunk = ((count + threads - 1) // threads + 63 & -64).intrinsic("umin", longest)
    fields = dict(frame=frame, loop=loop, count=count, chunk=chunk, users=threads)
    for name, value in dict(fields, taken=f.integer(0), finished=f.integer(0)).items():
        job.field(getattr(_Job, name)).store(value)
    with f.each(1, threads):
        task = "ptr @jaxapply_help"
        with f.when(_ask(f, frame, "ThreadPool_Schedule", ctx=context, task=task, data=job)):
            f.call("ptr", "jaxapply_release", job)
    # This thread works too, and waits only for chunks that have begun, never for a busy pool.
    f.call("ptr", "jaxapply_work", job)
    with f.as_long_as(lambda: job.field(_Job.finished).atomic_add(0) < count):
        f.call("i32", "sched_yield")
    f.call("ptr", "jaxapply_release", job)


def _ask(f: IrFunction, frame: Value, name: str, **arguments: Any) -> Value:
    """Calls a function of XLA's API, and returns whether it failed."""

    def call(result: str, name: str, **arguments: Any) -> Value:
        struct = getattr(abi, name)
        address = f.local(f"[{ctypes.sizeof(struct)} x i8]")
        arguments |= {
            "struct_size": f.integer(ctypes.sizeof(struct)),
            "extension_start": "ptr null",
        }
        for key, x in arguments.items():
            address.field(getattr(struct, key)).store(x)
        api = frame.field(abi.CallFrame.api).load()
        return f.call(result, api.field(getattr(abi.Api, f"XLA_FFI_{name}")).load(), address)

    error = call("ptr", name, **arguments)
    with f.when(failed := error.apply("icmp ne", "null")):
        call("void", "Error_Destroy", error=error)
    return failed


def _work() -> IrFunction:
    """Takes chunks until none is left. Only the holder of a chunk may touch the frame."""
    f = IrFunction("jaxapply_work", "ptr")
    (job,), next_start = f.parameters, f.local("i64")
    count, chunk = job.field(_Job.count).load("i64"), job.field(_Job.chunk).load("i64")

    def take() -> Value:
        next_start.store(start := job.field(_Job.taken).atomic_add(chunk))
        return start < count

    with f.as_long_as(take):
        start = next_start.load("i64")
        stop = (start + chunk).intrinsic("umin", count)
        f.call("ptr", job.field(_Job.loop).load(), job.field(_Job.frame).load(), start, stop)
        job.field(_Job.finished).atomic_add(stop - start)
    return f


def _help() -> IrFunction:
    f = IrFunction("jaxapply_help", "ptr")
    f.call("ptr", "jaxapply_work", *f.parameters)
    f.call("ptr", "jaxapply_release", *f.parameters)
    return f


def _release() -> IrFunction:
    f = IrFunction("jaxapply_release", "ptr")
    (job,) = f.parameters
    with f.when(job.field(_Job.users).atomic_add(-1) < 2):
        f.call("void", "free", job)
    return f
