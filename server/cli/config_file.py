"""Reads a YAML config file as text values, so that a key is parsed exactly as its flag is."""

from pathlib import Path

from engine.errors import LaunchError
from server.files import read_text


def read_config(path: Path) -> list[tuple[int, str, str | None]]:
    """Each entry's line number, key and value. A null or missing value is None."""
    import yaml  # most launches have no file

    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise LaunchError(f"{place}: not valid YAML: {problem or str(error).splitlines()[0]}") from None
    if root is None or root.tag.endswith(":null"):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise LaunchError(f"{path} must hold one `key: value` on each line")
    entries = []
    for key, value in root.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode) or not isinstance(value, yaml.ScalarNode):
            raise LaunchError(f"{path}, line {line}: a setting has one plain value, not a list or a section")
        entries.append((line, key.value, None if value.tag.endswith(":null") else value.value))
    return entries
