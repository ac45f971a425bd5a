"""Builds backend.cpp once for each version of it and of PyTorch, and lets it call Python."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
import traceback
from functools import cache
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("backend.cpp")
_BUILT = Path(__file__).parents[2] / "build" / "simulated_device"
_Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def build():
    root = Path(torch.__file__).parent
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{root}{torch.__version__}".encode()).hexdigest()
    target = _BUILT / f"{key[:16]}.so"
    _BUILT.mkdir(parents=True, exist_ok=True)
    with open(_BUILT / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", _SOURCE]
            command += [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", _BUILT / "unfinished"], check=True)
            (_BUILT / "unfinished").rename(target)
    return target


@cache
def library():
    loaded = ctypes.PyDLL(str(build()))
    loaded.current_stream.restype = loaded.next_freed.restype = ctypes.c_int64
    return loaded


def connect(answer):
    """`answer(name, first, second)` gives a number that is not negative, or None."""

    @torch.compiler.disable
    def callback(name, first, second):
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                return int(answer(name.decode(), first, second) or 0)
        except BaseException:  # none can pass through ctypes
            traceback.print_exc()
            return -1

    library().callback = _Callback(callback)
    library().install(library().callback)
