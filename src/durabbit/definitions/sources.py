"""The user's own source files, and their digest.

They are found by reading files, never by importing them or by asking what has been imported, so each
process that has the same source finds the same ones.
"""

import contextlib
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

_OURS = ("durabbit", "durabbit_adapters")
_STANDARD_LIBRARY = Path(os.__file__).parent
_LIBRARY_FOLDERS = frozenset(["site-packages", "dist-packages"])
_DEEPEST_NAMESPACE = 3
_RECORDED_MODULE = re.compile(r"^[\w/]+\.py(?=,)", re.MULTILINE)
_TESTS = re.compile(r"tests?|test_.*\.py|.*_test\.py|(conftest|tests)\.py")

# Parsing a large project would take seconds. A text that only looks like an import adds a file at worst.
_IMPORT = re.compile(r"import\b[ \t]*(\((?:[^()#]++|#.*+)*+\)|[^\n;#]*)")
_BEFORE_IMPORT = re.compile(r"(?:[^#]*[;:])?\s*(?:from\s+(\.*)([\w.]*)\s*)?")
_IMPORT_BY_NAME = re.compile(r"""import(?:_module|__)\(\s*["'](\.*)([\w.]+)["']""")
_FIRST_OF_EACH = re.compile(r"(?:^\(?|,)\s*([\w.]+)")


class Import(NamedTuple):
    """A module that an import statement names, after so many dots."""

    dots: int
    name: str


class _File(NamedTuple):
    """What a build takes from one source file."""

    digest: str
    imports: frozenset[Import]


class Sources:
    """The files as they were when each was first read, which is how the process has loaded them."""

    def __init__(self) -> None:
        self._read = cache(_read)
        self._mentions_durabbit = cache(lambda path: b"durabbit" in _content(path))
        self._top = cache(_top)
        self._files_of = cache(_files_of)
        self._modules = cache(_modules)
        self._find = cache(_find)
        self._records = cache(_records)
        self._distribution = cache(self._read_distribution)
        self.name = cache(self._name)
        self.digest = cache(self._digest)
        self.is_own = cache(self._is_own)

    def _name(self, path: Path) -> str:
        """Stands for a file, wherever its package is and whatever name it was imported by."""
        return f"{path.relative_to(self._top(path)).as_posix()} {self._read(path).digest}"

    def _is_own(self, path: Path) -> bool:
        """Of a file that holds a definition. A library's function can be an activity, or a converter.

        So what is installed counts as the user's own only if it uses durabbit.
        """
        top = self._top(path)
        if _is_python_or_durabbit(top):
            return False
        if not self._is_installed(top):
            return True
        files = (file for each in self._installed_with(top) for file in self._files_of(each))
        return any(self._mentions_durabbit(file) for file in files)

    def _is_installed(self, top: Path) -> bool:
        return _is_among_libraries(top) or bool(self._distribution(top))

    def _installed_with(self, top: Path) -> frozenset[Path]:
        return self._distribution(top) or frozenset([top])

    def _read_distribution(self, top: Path) -> frozenset[Path]:
        """The packages and modules that an installer put down together with this one, if one did."""
        for root in top.parents[:_DEEPEST_NAMESPACE]:
            line = f"\n{top.relative_to(root).as_posix()}{'/' if top.is_dir() else ','}"
            for record in self._records(root):
                if line in record:
                    return frozenset(self._top(root / each) for each in _RECORDED_MODULE.findall(record))
        return frozenset()

    def _digest(self, homes: frozenset[Path], imports: frozenset[Import]) -> str:
        return digest_of(*sorted(map(self.name, self.files(homes, imports))))

    def files(self, homes: frozenset[Path], imports: frozenset[Import]) -> set[Path]:
        """These files, their packages, and all of the user's own that they and `imports` lead to."""
        tops = {self._top(path) for path in homes}
        distributed = {each for top in tops for each in self._installed_with(top)}
        found: set[Path] = set()
        pending = [*homes, *(file for top in tops for file in self._files_of(top))]

        def follow(imported: Iterable[Path]) -> None:
            for path in imported:
                if (top := self._top(path)) not in tops:
                    if _is_python_or_durabbit(top) or (top not in distributed and self._is_installed(top)):
                        continue
                    tops.add(top)
                    pending.extend(self._files_of(top))
                pending.append(path)

        for each in imports:
            follow(self._imported(each, Path.cwd(), Path.cwd()))
        while pending:
            if (path := pending.pop()) not in found:
                found.add(path)
                folder, root = path.parent, self._top(path).parent
                for each in self._read(path).imports:
                    follow(self._imported(each, folder, root))
        return found

    def _imported(self, wanted: Import, folder: Path, root: Path) -> tuple[Path, ...]:
        """The files that an import may load, for a file in `folder` whose package lies in `root`."""
        if wanted.dots:
            return self._modules([folder, *folder.parents][: wanted.dots][-1], wanted.name)
        return self._modules(root, wanted.name) or self._find(wanted.name)


def digest_of(*parts: str) -> str:
    """A digest of these texts in their order."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:  # Then Python cannot load it either.
        return b""


def _read(path: Path) -> _File:
    text = _content(path).decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").replace("\r", "\n")
    return _File(digest_of(text), frozenset(_imports(text.replace("\\\n", " "))))


def _imports(text: str) -> Iterator[Import]:
    for match in _IMPORT.finditer(text):
        line_start = text.rfind("\n", 0, match.start()) + 1
        if before := _BEFORE_IMPORT.fullmatch(text, line_start, match.start()):
            dots, package = len(before[1] or ""), before[2]
            for name in _FIRST_OF_EACH.findall(re.sub("#.*", "", match[1])) or [""]:
                yield Import(dots, f"{package or ''}.{name}".strip("."))
    for dots_text, name in _IMPORT_BY_NAME.findall(text):
        yield Import(len(dots_text), name)


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


def _top(path: Path) -> Path:
    """The outermost package that has this file, or else the file."""
    top = path
    for folder in path.parents:
        if not _is_package(folder):
            break
        top = folder
    return top


def _files_of(top: Path) -> list[Path]:
    """A package's modules. Tests are often not deployed, so they count only where they are imported."""
    if not top.is_dir():
        return [top]
    files: list[Path] = []
    for folder, folders, names in os.walk(top):
        folders[:] = [
            each for each in folders if _is_package(Path(folder, each)) and not _TESTS.fullmatch(each)
        ]
        files += (Path(folder, each) for each in names if _is_module(each) and not _TESTS.fullmatch(each))
    return files


def _is_module(name: str) -> bool:
    return re.fullmatch(r"\w+\.py", name) is not None


def _modules(folder: Path, name: str) -> tuple[Path, ...]:
    """The files under this folder along a dotted name, whose last part may be no module."""
    files = []
    for part in filter(None, name.split(".")):
        folder /= part
        if _is_package(folder):
            files.append(folder / "__init__.py")
        elif os.path.isfile(module := folder.with_suffix(".py")):
            return *files, module
    return tuple(files)


def _find(name: str) -> tuple[Path, ...]:
    """The same on Python's path. Only the first part is asked for, since the others would be imported."""
    first = name.partition(".")[0]
    if first in sys.stdlib_module_names or first in ("__main__", *_OURS):
        return ()
    try:
        spec = importlib.util.find_spec(first)
    except (ImportError, ValueError):
        return ()
    if spec is None:
        return ()
    places = spec.submodule_search_locations or [spec.origin or ""]
    folders = [Path(os.path.abspath(place)).parent for place in places if place]
    return tuple(file for folder in folders for file in _modules(folder, name))


@cache
def _is_python_or_durabbit(top: Path) -> bool:
    return top.name in _OURS or (top.is_relative_to(_STANDARD_LIBRARY) and not _is_among_libraries(top))


def _is_among_libraries(top: Path) -> bool:
    return not _LIBRARY_FOLDERS.isdisjoint(top.parts)


def _records(folder: Path) -> list[str]:
    """The lists of files that installers have left in this folder."""
    records = []
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".dist-info") and (record := folder / name / "RECORD").is_file():
                records.append("\n" + record.read_text("utf-8", "replace"))
    return records
