"""public_api.txt records what programs may rely on. A line may be added, and never changed.

After adding to the API, run this file as a script to record the addition.
"""

import argparse
import importlib
import inspect
import pkgutil
import re
import tempfile
from pathlib import Path

import pytest
from programs import ROOT, compile_with_library, run

import ropekit
from ropekit._cli.arguments import parser

RECORD = Path(__file__).with_name("public_api.txt")


def signature_lines(name, function):
    """A line for each parameter, so that a new keyword changes none of the others."""
    yield name
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else index
        yield f"{name}({place}: {parameter.replace(annotation=parameter.empty)})"


def class_lines(name, cls):
    if hasattr(cls, "backward"):  # an autograd function, whose other members are PyTorch's
        yield from signature_lines(f"{name}.forward", cls.forward)
        return
    yield from signature_lines(name, cls)
    for member, value in inspect.getmembers(cls):
        if member.startswith("_") and member != "__call__":
            continue
        if inspect.isfunction(value) or inspect.ismethod(value):
            yield from signature_lines(f"{name}.{member}", value)
        elif member != "__call__":
            yield f"{name}.{member}"


def python_lines():
    found = pkgutil.walk_packages(ropekit.__path__, "ropekit.")
    for module_name in ["ropekit", *(m.name for m in found if "._" not in m.name)]:
        if module_name.endswith("diffusers"):
            pytest.importorskip("diffusers")
        module = importlib.import_module(module_name)
        for name in getattr(module, "__all__", []):
            value, name = getattr(module, name), f"{module_name}.{name}"
            if inspect.isclass(value):
                yield from class_lines(name, value)
            else:
                yield from signature_lines(name, value) if callable(value) else [name]
    yield from (f"ropekit.info()[{key!r}]" for key in ropekit.info())


def command_lines():
    (commands,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        for action in command._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"{name} {flag}"
                yield from (f"{name} {flag} {choice}" for choice in action.choices or [])


def c_lines(library):
    exported = run("nm", "--dynamic", "--defined-only", library / "libropekit.so")
    yield from (f"symbol {line.split()[-1]}" for line in exported.splitlines())

    paths = sorted((ROOT / "include/ropekit").rglob("*.h"))
    headers = re.sub(r"(?s)/\*.*?\*/", "", "".join(path.read_text() for path in paths))
    yield from (" ".join(f.split()) for f in re.findall(r"(?m)^ROPEKIT_API ([^;]+);", headers))
    yield from re.findall(r"ROPEKIT_\w+ = \d+", headers)

    prints = []
    for struct, body in re.findall(r"(?s)typedef struct (\w+) \{(.*?)\}", headers):
        if "struct_size" not in body:  # only a tagged struct may grow
            prints.append(f'printf("{struct}: %zu bytes\\n", sizeof({struct}));')
        for field in (" ".join(field.split()) for field in body.split(";")[:-1]):
            name = re.search(r"\(\*(\w+)\)|(\w+)(\[\w+\])*$", field)
            offset = f"offsetof({struct}, {name[1] or name[2]})"
            prints.append(f'printf("{struct} + %zu: {field}\\n", {offset});')
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "layout.c")
        includes = "".join(f'#include "{path}"\n' for path in paths)
        source.write_text(f"#include <stdio.h>\n{includes}int main(void) {{{''.join(prints)}}}\n")
        yield from run(compile_with_library(source, library)).splitlines()


def assert_recorded(language, lines):
    recorded = {line for line in RECORD.read_text().splitlines() if line.split()[0] == language}
    present = {f"{language} {line}" for line in lines}
    assert sorted(recorded - present) == [], "programs written against a release would break"
    assert sorted(present - recorded) == [], "record these additions, or make them private"


def test_python_names_and_signatures_are_as_recorded():
    assert_recorded("python", python_lines())


def test_commands_and_flags_are_as_recorded():
    assert_recorded("command", command_lines())


def test_c_symbols_and_layouts_are_as_recorded(library):
    assert_recorded("c", c_lines(library))


if __name__ == "__main__":
    parts = {"c": c_lines(ROOT / "build/release"), "command": command_lines()}
    parts["python"] = python_lines()
    new = [f"{language} {line}" for language, lines in parts.items() for line in lines]
    RECORD.write_text("\n".join(dict.fromkeys(RECORD.read_text().splitlines() + new)) + "\n")
