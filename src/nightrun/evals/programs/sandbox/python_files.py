"""Chooses the files that a sandbox sees: the system's programs and libraries, this Python and numpy.

Python may be in a venv, a conda environment or pyenv's folder, with the user's files above it and beside it. So only
its own parts are shown, and at a path of their own. Run as a script, this prints bubblewrap's arguments for them.
"""

import ctypes
import importlib.util
import json
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

PYTHON = "/python/bin/python3"
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64")


class _Loaded(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def arguments() -> Iterator[str]:
    for folder in _SYSTEM:
        if os.path.islink(folder):
            yield from ("--symlink", os.readlink(folder), folder)
        elif os.path.isdir(folder):
            yield from ("--ro-bind", folder, folder)
    yield from ("--ro-bind-try", "/etc/ld.so.cache", "/etc/ld.so.cache")

    library = Path(sysconfig.get_path("stdlib"))
    inside = f"/python/{sys.platlibdir}/{library.name}"
    yield from ("--ro-bind", os.path.realpath("/proc/self/exe"), PYTHON, "--ro-bind", str(library), inside)
    if (library / "site-packages").is_dir():
        yield from ("--tmpfs", f"{inside}/site-packages", "--remount-ro", f"{inside}/site-packages")
    packages = _numpy_folders()
    for package in packages:
        yield from ("--ro-bind", str(package), f"/python/packages/{package.name}")

    for module in library.glob("lib-dynload/*.so"):
        with suppress(OSError):
            ctypes.CDLL(str(module))  # which loads the shared libraries that it needs
    shown = [folder.resolve() for folder in (*map(Path, _SYSTEM), library, *packages)]
    own: dict[str, Path] = {}
    for file in _loaded_libraries():
        if file.name.startswith("ld-") and not any(map(file.is_relative_to, _SYSTEM)):
            yield from ("--ro-bind", str(file), str(file))  # the loader, whose path is written in the executable
        elif not any(map(file.parent.resolve().is_relative_to, shown)) or _is_link_out(file, shown):
            own |= dict.fromkeys(_names_of(file), file.resolve())
    bound: dict[Path, str] = {}
    for name, file in sorted(own.items()):
        first = bound.setdefault(file, name)
        yield from ("--ro-bind", str(file)) if name == first else ("--symlink", first)
        yield f"/python/lib/{name}"
    yield from ("--setenv", "PYTHONHOME", "/python", "--setenv", "PYTHONPATH", "/python/packages")
    yield from ("--setenv", "LD_LIBRARY_PATH", "/python/lib")


def _names_of(library: Path) -> list[str]:
    """Return every name of a library in its folder. conda's OpenBLAS is asked for by three, and loaded once."""
    file = library.resolve()
    return [library.name, *(name for name, target in _links_in(library.parent.resolve()).items() if target == file)]


@cache
def _links_in(folder: Path) -> dict[str, Path]:
    return {each.name: each.resolve() for each in folder.glob("*.so*") if each.is_symlink()}


def _is_link_out(file: Path, shown: list[Path]) -> bool:
    """Whether a library is a link to a place that is not shown, as Debian's links through /etc/alternatives are."""
    if not file.is_symlink():
        return False
    target = Path(os.path.normpath(file.parent.resolve() / file.readlink()))
    return not any(map(target.parent.resolve().is_relative_to, shown))


def _numpy_folders() -> list[Path]:
    """Return numpy's folders. Models use it unasked, and HumanEval+ has it in its tests."""
    if not importlib.util.find_spec("numpy"):
        return []
    import numpy as np

    np.linalg.inv(np.eye(2) @ np.eye(2))  # MKL loads its libraries at their first use
    folder = Path(np.__file__).parent
    return [each for each in (folder, folder.with_name("numpy.libs")) if each.is_dir()]


def _loaded_libraries() -> list[Path]:
    """Return this process's shared libraries by the names that they were asked for, which may be links."""
    names: list[str] = []

    def note(loaded: Any, size: int, data: int) -> int:
        names.append(os.fsdecode(loaded.contents.name or b""))
        return 0

    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Loaded), ctypes.c_size_t, ctypes.c_void_p)(note)
    ctypes.CDLL(None).dl_iterate_phdr(callback, None)
    return [Path(name) for name in names if os.path.isabs(name)]


if __name__ == "__main__":
    print(json.dumps([*arguments()]))
