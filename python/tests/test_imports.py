"""How the package's modules depend on each other."""

import ast
import graphlib
from pathlib import Path

import cuda_pinned


def test_no_imports_form_a_circle():
    root = Path(cuda_pinned.__file__).parent
    files = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in (*root.rglob("*.py"), *root.rglob("*.pyi"))
    }
    graph = graphlib.TopologicalSorter()
    for module, path in files.items():
        names = []
        for node in ast.walk(ast.parse(path.read_text())):  # Also those in functions.
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                whole = [f"{node.module}.{alias.name}" for alias in node.names]
                names += [name if name in files else node.module for name in whole]
        # Importing from another package runs its `__init__` too.
        packages = {name.rpartition(".")[0] for name in names}
        names += [package for package in packages if not f"{module}.".startswith(f"{package}.")]
        graph.add(module, *(name for name in names if name in files))
    graph.prepare()  # It raises `CycleError`, which lists the circle.
