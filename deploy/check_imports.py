"""Fails the image's build if the driver imports something that the image lacks.

The Dockerfile deletes parts of some dependencies. This imports each module of the driver, and also
runs the import statements inside its functions.
"""

import ast
import importlib
import inspect
import pkgutil

import dra_driver

_NOT_IN_THE_IMAGE = "rattler"  # Only the demo's download of Kubernetes needs it.

for found in pkgutil.walk_packages(dra_driver.__path__, "dra_driver."):
    if found.name.endswith(".__main__"):
        continue
    module = importlib.import_module(found.name)
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            statement = ast.unparse(node)
            if _NOT_IN_THE_IMAGE not in statement:
                exec(statement, {})
