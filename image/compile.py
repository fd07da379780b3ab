"""Compiles the image's Python, without what a running vk never reads: `compile.py FOLDER...`

The root filesystem is read-only at run time, so Python could not keep the bytecode itself. From
3.14 on, each annotated function also holds a second function, which would compute its annotations.
Those and the docstrings take 8 MiB of each process. Unlike `python -OO`, this keeps the asserts.
"""

import ast
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path

# Within a given folder. vk runs none of these, and some hold files that are not valid Python.
SKIPPED = re.compile(r"(^|/)(site-packages|tests?|idlelib|lib2to3|tkinter|turtledemo)/")
HELP = "/vk/cli/"  # These docstrings are the commands' --help.
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class LeanLoader(SourceFileLoader):
    """Writes ordinary bytecode files, of the source less its docstrings and signatures' types."""

    def source_to_code(self, data, path, *_, **__):
        tree = ast.parse(data, path)
        for node in ast.walk(tree):
            if isinstance(node, FUNCTIONS):
                drop_annotations(node)
            if isinstance(node, (ast.Module, ast.ClassDef, *FUNCTIONS)) and HELP not in path:
                empty_docstring(node)
        return compile(tree, path, "exec", dont_inherit=True)


def drop_annotations(function):
    """Remove a function's annotations, unless `singledispatch` reads them in its `register`."""
    if any("register" in ast.unparse(each) for each in function.decorator_list):
        return
    function.returns = None
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None


def empty_docstring(node):
    """Make the docstring empty. It stays a string, as some libraries format or extend theirs."""
    if ast.get_docstring(node, clean=False):
        node.body[0].value.value = ""


def compile_file(path):
    Path(cache_from_source(path)).unlink(missing_ok=True)
    sys.dont_write_bytecode = False
    LeanLoader("any", path).get_code("any")


if __name__ == "__main__":
    sources = [
        str(path)
        for folder in map(Path, sys.argv[1:])
        for path in folder.rglob("*.py")
        if not SKIPPED.search(str(path.relative_to(folder)))
    ]
    with ProcessPoolExecutor() as pool:
        list(pool.map(compile_file, sources, chunksize=20))
