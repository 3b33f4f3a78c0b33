"""Describes genloop's public names, arguments, flags and routes, as JSON.

Run with a release first on the path, it writes the record that `test_released.py` holds us to:

    python tests/surface.py > tests/data/released/surface.json
"""

import dataclasses
import inspect
import json
from pathlib import Path

import typer.main

import genloop
import genloop.compat.genai
from genloop.cli import app
from genloop.server.app import make_app
from genloop.server.settings import ServerSettings

_PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__next__"}
# Users get these from a model and never construct them.
_MADE_BY_GENLOOP = {
    "genloop.Model",
    "genloop.Chat",
    "genloop.Generator",
    "genloop.Stream",
    "genloop.AsyncStream",
}


def describe():
    """Return each public name, with the facts about it that a program may rely on."""
    options = list(genloop.GenerationOptions.__annotations__)
    surface = {"options": options, "routes": _routes(), **_commands()}
    for module in (genloop, genloop.compat.genai):
        for name in module.__all__:
            surface |= _member(f"{module.__name__}.{name}", getattr(module, name))
    return surface


def _member(name, member):
    if not inspect.isclass(member):
        return {name: _parameters(member) if callable(member) else []}
    found = {name: [f"is a {base.__name__}" for base in member.__mro__[1:-1] if _is_public(base)]}
    if issubclass(member, BaseException | dict):  # The options are a TypedDict.
        return found
    if dataclasses.is_dataclass(member):  # Users read results, and never construct them.
        return {name: [f"has {field.name}" for field in dataclasses.fields(member)]}
    if name not in _MADE_BY_GENLOOP:
        found[name] += _parameters(member)
    for attribute in dir(member):
        if attribute in _PROTOCOLS:
            found[f"{name}.{attribute}"] = []
        elif not attribute.startswith("_"):
            found |= _member(f"{name}.{attribute}", getattr(member, attribute))
    return found


def _is_public(kind):
    return kind.__module__ == "builtins" or kind.__name__ in genloop.__all__


def _parameters(function):
    facts = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "self":
            continue
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            facts.append(f"takes any {parameter.kind.description} argument")
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts.append(f"takes {parameter.name} at {place}")
        if parameter.kind != parameter.POSITIONAL_ONLY:
            facts.append(f"takes {parameter.name} by name")
        if parameter.default is parameter.empty:
            facts.append(f"requires {parameter.name}")
        else:
            facts.append(f"defaults {parameter.name} to {parameter.default!r}")
    return facts


def _commands():
    root = typer.main.get_command(app)
    commands = {f"$ genloop {name}": command for name, command in root.commands.items()}
    return {name: _flags(command) for name, command in {"$ genloop": root, **commands}.items()}


def _flags(command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    facts = [f"takes an argument at {place}" for place in range(len(arguments))]
    facts += [f"requires an argument at {at}" for at, p in enumerate(arguments) if p.required]
    for option in (p for p in command.params if p.param_type_name == "option"):
        for flag in (*option.opts, *option.secondary_opts):
            facts.append(f"takes {flag} {'alone' if option.is_flag else 'with a value'}")
            facts += [f"takes {flag} repeatedly"] if option.multiple else []
        facts += [f"requires {option.opts[0]}"] if option.required else []
    return facts


def _routes():
    package = Path(__file__).parent / "data" / "packages" / "gemma2-oga-gqa"
    with genloop.load(package, provider="cpu") as model:
        routes = make_app(model, ServerSettings("model")).routes
    return [f"{method} {route.path}" for route in routes for method in sorted(route.methods)]


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in describe().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
