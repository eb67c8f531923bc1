"""The manual's code runs, its commands parse, its links lead somewhere, and its API page is whole."""

import inspect
import json
import re
import shlex
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import typer

import lazydata as ld
from corpus import write_rows
from launch import JOBS, ROOT
from lazydata.cli.main import app
from standin_hub import StandinHub

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def blocks(page, *languages):
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"(?ms)^```(\w*)\n(.*?)^```", text)
    return [(block[1], text.count("\n", 0, block.start(2)), block[2]) for block in found if block[1] in languages]


@pytest.mark.slow
def test_every_block_of_python_and_yaml_runs(tmp_path):
    found = {page.name: own for page in PAGES if (own := blocks(page, "python", "yaml"))}
    (tmp_path / "blocks.json").write_text(json.dumps(found))
    documents = write_rows(tmp_path / "documents", [40], documents=True)
    (tmp_path / "squad").mkdir()
    question = {"question": "ka", "context": "ke ki", "answers": {"text": ["ki"], "answer_start": [3]}}
    (tmp_path / "squad" / "train.jsonl").write_text(json.dumps(question))
    with StandinHub() as hub:
        hub.add_repo("wikimedia/wikipedia", {"20231101.bn": documents, "20231101.en": documents})
        bengali = {f"data/ben_Beng/train/{path.name}": path for path in Path(documents).iterdir()}
        hub.add_configs("HuggingFaceFW/fineweb-2", {"ben_Beng": ("data/ben_Beng/train/*", bengali)})
        hub.add_bucket("owner/corpus", {f"train/{path.name}": path.read_bytes() for path in Path(documents).iterdir()})
        hub.add_repo("rajpurkar/squad", tmp_path / "squad")
        script = f"import runpy; runpy.run_path({str(JOBS / 'docs_world.py')!r}, run_name='__main__')"
        printed = hub.run(script, tmp_path / "blocks.json")
    ran = re.findall(r"(?m)^ran (\S+) (\d+)$", printed)
    assert len(ran) > 25 and ran == [(page, str(line)) for page, own in found.items() for _, line, _ in own]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_exist_and_take_their_flags(page):
    assert not blocks(page, "", "bash", "py", "yml"), "name the language sh, python or yaml, so that it is checked"
    for _, _, code in blocks(page, "sh"):
        for line in re.split(r"\n|&&", code.replace("\\\n", " ")):
            words = shlex.split(line, comments=True)
            flags = {word.partition("=")[0] for word in words if word.startswith("--")}
            if words[:1] == ["lazydata"]:
                command = typer.main.get_command(app).commands[words[1]]
                command = command.commands[words[2]] if hasattr(command, "commands") else command
                assert flags <= {flag for parameter in command.params for flag in parameter.opts}, line
            for place, script in enumerate(words):
                if script.endswith(".py"):
                    source = (ROOT / script).read_text() + (ROOT / "benchmarks" / "harness.py").read_text()
                    assert all(f'"{flag}"' in source for flag in flags.intersection(words[place:])), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], target


def test_the_api_page_has_every_public_name_with_its_parameters():
    listed = re.findall(r"`ld\.([\w.]+)(\([^)]*\))?`", API)
    methods = {f"{kind}.{name}" for kind in ("Stream", "Loader") for name in vars(getattr(ld, kind)) if name[0] != "_"}
    assert {name.partition(".")[0] for name, _ in listed} == set(ld.__all__)
    assert methods <= {name for name, _ in listed}
    for name, parameters in listed:
        subject = reduce(getattr, name.split("."), ld)
        if parameters:
            real = [parameter for parameter in inspect.signature(subject).parameters if parameter != "self"]
            assert re.findall(r"\w+", parameters) == real, name


def test_the_api_page_has_the_names_of_every_public_module():
    rows = dict(re.findall(r"(?m)^\| \[`(lazydata[\w.]+)`\].*? \| (.*) \|$", API))
    folders = (Path(ld.__file__).parent / name for name in ("compat", "integrations"))
    layers = {f"lazydata.{folder.name}.{file.stem}" for folder in folders for file in folder.glob("[a-z]*.py")}
    assert set(rows) == {*(name for name in layers if hasattr(import_module(name), "__all__")), "lazydata.export"}
    for module, names in rows.items():
        assert set(re.findall(r"`(\w+)`", names)) == set(import_module(module).__all__)
