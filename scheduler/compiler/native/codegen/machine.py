"""This CPU, and the way from a function's IR to its address. Importing this loads LLVM."""

import ctypes
import hashlib
import mmap
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from devices.cores import usable_cores
from scheduler.background import checkpoint, fork_barrier
from scheduler.compiler.native.codegen import cache as disk
from scheduler.compiler.native.codegen.ir import IrFunction
from scheduler.compiler.native.codegen.target import Target

_TRIPLE: str = llvm.get_process_triple()
_CPU: str = llvm.get_host_cpu_name()
_FEATURES: str = llvm.get_host_cpu_features().flatten()
_COMPILER = repr((llvmlite.__version__, llvm.llvm_version_info, _TRIPLE, _CPU, _FEATURES))
MACHINE_KEY = hashlib.sha256(_COMPILER.encode()).hexdigest()[:40]

THREADS = usable_cores()
IS_X86 = _TRIPLE.startswith("x86_64")

_addresses: dict[str, int] = {}

HOST = Target.of(_FEATURES, THREADS, is_x86=IS_X86)


def load(functions: Sequence[IrFunction]) -> list[int]:
    """The address of each function, compiled unless this process or the disk has it already."""
    names = [_name(function) for function in functions]
    has_grown = False
    for name, function in zip(names, functions, strict=True):
        checkpoint()
        with fork_barrier():  # Neither another thread nor a child may find LLVM at work.
            if name not in _addresses:
                if (object_code := disk.read(name)) is None:
                    object_code = _compile(function.text(name))
                    disk.write(name, object_code)
                    has_grown = True
                _engine().add_object_file(llvm.ObjectFileRef.from_data(object_code))
                _engine().finalize_object()
                _addresses[name] = _engine().get_function_address(name)
    if has_grown:
        disk.trim()
        _page_out_llvm()
    return [_addresses[name] for name in names]


def _page_out_llvm() -> None:
    """Compiling touches some 40 MiB of LLVM's code, which need not stay in the process's memory.

    Those pages are never written, so Linux maps them in again from the file if they are needed.
    """
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            if b" r-xp " in line and line.endswith(b"/libllvmlite.so"):
                start, stop = (int(address, 16) for address in line.split()[0].split(b"-"))
                span = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
                ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def _name(function: IrFunction) -> str:
    return "k" + hashlib.sha256((_COMPILER + function.text("")).encode()).hexdigest()[:40]


@cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The code model that lets a JIT put code and data anywhere.
    target = llvm.Target.from_triple(_TRIPLE)
    return target.create_target_machine(_CPU, _FEATURES, opt=2, codemodel="jitdefault", jit=True)


@cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())


def _compile(text: str) -> bytes:
    machine = _machine()
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        # The vectors are explicit, so a few passes do all that the whole pipeline would.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_instruction_combine_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        object_code: bytes = machine.emit_object(module)
        return object_code
