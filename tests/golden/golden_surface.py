"""Reads the arguments of the public names, and the flags of the commands."""

import inspect
import re
import subprocess
from functools import reduce
from importlib import import_module

from golden_service import COMMAND


def public(name):
    """The object for a name such as "lazydata.export:TokenStore.__len__"."""
    module, _, members = name.partition(":")
    return reduce(getattr, members.split("."), import_module(module))


def arguments(function):
    """Each argument's name, kind and, if it has one, default."""
    return [
        {"name": argument.name, "kind": argument.kind.name}
        | ({} if argument.default is argument.empty else {"default": repr(argument.default)})
        for argument in inspect.signature(function).parameters.values()
        if argument.name != "self"
    ]


def flags(command):
    """What `--help` tells of a command's arguments, in their order, and of its flags."""
    text = subprocess.run([*COMMAND, *command.split(), "--help"], capture_output=True, text=True, check=True).stdout
    found = {"arguments": [], "flags": {}}
    for section, body in re.findall(r"^(Arguments|Options):\n((?: .*\n)+)", text, re.MULTILINE):
        for entry in re.split(r"\n(?=  \S)", body):
            name, *value = re.split(r"\s{2,}", entry.strip())[0].split(" ", 1)
            words = " ".join(entry.split())
            default = re.search(r"\[default: ([^;\]]+)", words)
            facts = {"required": "required]" in words, "default": default and default[1]}
            if section == "Arguments":
                found["arguments"].append(facts)
            else:
                choices = re.findall(r"\w+", value[0]) if value and "|" in value[0] else []
                found["flags"][name] = facts | {"takes a value": bool(value), "choices": choices}
    return found
