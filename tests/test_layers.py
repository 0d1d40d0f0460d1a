"""Each package of sparkred imports only from lower layers."""

import ast

from table_support import PROJECT_ROOT

LAYERS_BOTTOM_UP = [
    ["errors", "log_context"],
    ["phases"],
    ["progress"],
    ["options"],
    ["storage"],
    ["results"],
    ["engine"],
    ["io"],
    ["conformance"],
    ["preprocessing"],
    ["pairs"],
    ["model"],
    ["selection"],
    ["reduction", "induction"],
    ["state"],  # above the algorithms, which must not depend on how a state is stored
    ["reporting", "evaluation"],
    ["api"],
    ["cli", "sklearn", "ml", "__init__"],
    ["__main__", "jobs"],
]
LAYER_INDEX_BY_PACKAGE = {package: index for index, packages in enumerate(LAYERS_BOTTOM_UP) for package in packages}


def test_packages_import_only_from_lower_layers():
    source_root = PROJECT_ROOT / "sparkred"
    violations = []
    for path in source_root.rglob("*.py"):
        importing_package = path.relative_to(source_root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if not (isinstance(node, ast.ImportFrom) and node.module.startswith("sparkred.")):
                continue
            imported_package = node.module.split(".")[1]
            if imported_package == importing_package:
                continue
            if LAYER_INDEX_BY_PACKAGE[imported_package] >= LAYER_INDEX_BY_PACKAGE[importing_package]:
                violations.append((path.name, node.module))
    assert violations == []
