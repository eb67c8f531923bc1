"""YAML in which text stays text: `no`, `2024-01-01` and `1.10` are strings until a schema says otherwise."""

from typing import IO, Any

import yaml

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class Unquoted(str):
    """Text without quotes, which may stand for a number or a truth value."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a mapping in which a key is given twice.

        PyYAML would let the last of two equal keys win, and so lose a source without a word.
        """
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _construct_text(loader: Any, node: Any) -> str:
    return str(node.value) if node.style else Unquoted(node.value)


_Loader.add_constructor("tag:yaml.org,2002:str", _construct_text)


def read_yaml(file: IO[bytes]) -> Any:
    """Parse `file` into mappings, lists, strings and None, or raise `yaml.YAMLError`."""
    try:
        return yaml.load(file, _Loader)
    except RecursionError:
        raise yaml.YAMLError("it is nested too deeply") from None
    except yaml.reader.ReaderError as error:
        raise yaml.YAMLError(f"{error.reason} at position {error.position}; save it as UTF-8") from None
