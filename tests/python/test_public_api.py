"""public_api.txt records what programs may rely on. A changed line needs an upgrade step.

After adding to the API, run this file as a script to record the addition.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pkgutil
import re
import tempfile
import typing
from pathlib import Path

import numpy as np
import pytest
from programs import ROOT, compile_with_library, run

import ropekit
from ropekit._cli import main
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
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field}" for field in typing.get_type_hints(cls) if field != "_")
    for member, value in inspect.getmembers(cls):
        if member.startswith("_") and member not in ("__call__", "__enter__"):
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
    handle = importlib.import_module("ropekit.integrations._patch").Patch
    yield from (line for line in class_lines("patch()", handle) if line.startswith("patch()."))
    yield from (f"ropekit.info()[{key!r}]" for key in ropekit.info())


def command_lines():
    (commands,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    yield from (flag for action in parser()._actions for flag in action.option_strings)
    for name, command in commands.choices.items():
        for action in command._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"{name} {flag}"
                yield from (f"{name} {flag} {choice}" for choice in action.choices or [])


def keys_in(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys_in(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys_in(item, f"{path}.{key}")


def json_lines():
    """The keys that the commands print for a port that turns by another theta."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        q, config = folder / "q.npy", folder / "config.json"
        np.save(q, np.random.default_rng(0).normal(size=(64, 2, 16)))
        config.write_text('{"model_type": "llama", "head_dim": 16, "rope_theta": 100}')

        def keys(*command):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                main([*map(str, command), "--json"])
            return [*keys_in(json.loads(printed.getvalue()), command[0])]

        yield from keys("apply", q, q, "--config", config, "--dump", folder)
        yield from keys("apply", folder / "q_normed.bin", "--shape=64,2,16", "-o", q.with_name("y"))
        q.with_name("y").replace(roped := folder / "q_roped.bin")
        yield from keys("check", folder)
        pair = folder / "q_normed.bin", roped, "--shape=64,2,16"
        yield from keys("diagnose", *pair, "--config", config, "--positions=1")
        yield from keys("inspect", config) + keys("bench", "--tokens=1") + keys("info")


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


def test_json_keys_are_as_recorded():
    assert_recorded("json", json_lines())


def test_c_symbols_and_layouts_are_as_recorded(library):
    assert_recorded("c", c_lines(library))


if __name__ == "__main__":
    parts = {"c": c_lines(ROOT / "build/release"), "command": command_lines()}
    parts |= {"python": python_lines(), "json": json_lines()}
    new = [f"{language} {line}" for language, lines in parts.items() for line in lines]
    RECORD.write_text("\n".join(dict.fromkeys(RECORD.read_text().splitlines() + new)) + "\n")
