"""The manual names every key, command and flag, and none that is gone."""

import re
import typing
from pathlib import Path

import pytest
import yaml

from disagg.cli import main
from disagg.config.file import check
from disagg.config.keys import File, Servers, WorkerKeys
from disagg.config.options import CHOICES

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "configuration.md").read_text()
COMMAND_LINE, _, THE_FILE = PAGE.partition("\n## The file\n")


def leaves(section, at=""):
    """Each key that holds a value, and its field. A role repeats no worker key."""
    for key, field in section.model_fields.items():
        if section is Servers and key in WorkerKeys.model_fields:
            continue
        if hasattr(inner := type(field.default), "model_fields"):
            yield from leaves(inner, f"{at}{key}.")
        else:
            yield at + key, field


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) - {"--help"}


@pytest.fixture
def help_of(monkeypatch, capsys):
    def help_of(*command):
        monkeypatch.setattr("sys.argv", ["disagg", *command, "--help"])
        monkeypatch.setenv("COLUMNS", "500")
        with pytest.raises(SystemExit):
            main.run()
        return capsys.readouterr().out

    return help_of


def test_every_key_has_a_row_with_its_default_and_its_choices():
    rows = re.findall(r"^\| `(.+?)` \| `(.+?)` \|(.*)", THE_FILE, re.MULTILINE)
    fields = dict(leaves(File))
    defaults = {key: yaml.safe_load(default) for key, default, _ in rows}
    assert defaults == {key: field.default for key, field in fields.items()}
    for key, default, meaning in rows:
        if typing.get_origin(kind := fields[key].annotation) is typing.Literal:
            assert set(typing.get_args(kind)) <= {default, *re.findall("`(.+?)`", meaning)}, key


def test_every_flag_of_serve_has_a_row_with_its_choices(help_of):
    rows = dict(re.findall(r"^\| (`-.+?) \|(.*)", COMMAND_LINE, re.MULTILINE))
    assert flags_in(" ".join(rows)) == flags_in(help_of("serve"))
    for name, choices in CHOICES.items():
        assert set(choices) <= set(re.findall("`(.+?)`", rows[f"`--{name.replace('_', '-')}`"])), (
            name
        )


def test_every_command_is_listed_with_its_flags(help_of):
    commands = set(re.search(r"\{(.+?)\}", help_of())[1].split(","))
    assert set(re.findall(r"^\| `disagg (\w+)", COMMAND_LINE, re.MULTILINE)) == commands
    apart = {"bench", "plan"}
    flags = {flag for command in commands - apart for flag in flags_in(help_of(command))}
    assert flags_in(COMMAND_LINE) == flags
    assert flags_in((DOCS / "bench.md").read_text()) == flags_in(help_of("bench"))
    assert flags_in((DOCS / "planning.md").read_text()) >= flags_in(help_of("plan"))


def test_the_manuals_config_files_load():
    pages = "".join(path.read_text() for path in DOCS.glob("*.md"))
    examples = re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL)
    assert examples
    for example in examples:
        check(yaml.safe_load(example), example)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.is_file(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
