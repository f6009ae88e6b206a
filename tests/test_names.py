"""A type's name has one meaning in the whole package."""

import ast
import re
from collections import defaultdict
from pathlib import Path


def test_no_type_name_is_defined_twice():
    places = defaultdict(list)
    for file in (Path(__file__).parents[1] / "src").rglob("*.py*"):
        for node in ast.parse(file.read_text()).body if file.suffix in (".py", ".pyi") else ():
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            for name in getattr(node, "name", ""), *(getattr(t, "id", "") for t in targets):
                if re.fullmatch(r"_?[A-Z]+[a-z]\w*", name):
                    places[name.lstrip("_")].append(file.name)
    assert {"Branch", "Method", "Program"} <= places.keys()
    assert {name: files for name, files in places.items() if files[1:]} == {}
