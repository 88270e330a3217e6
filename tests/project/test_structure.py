"""Rules of the code's layout that import-linter cannot check."""

import ast
import re
from collections import defaultdict

import pytest
from support.tools import ROOT

from markpatch.arch import ARCHITECTURES, ISAS
from markpatch.model import IsaName

PACKAGE, C_SOURCES = ROOT / "markpatch", ROOT / "c_src"
MODULES = sorted(PACKAGE.rglob("*.py"))
INSTRUCTION_SET = re.compile(
    r"x86|x87|amd64|i[3-6]86|aarch64|thumb|(?<![a-z])arm(?:32|64|hf|v\d)?(?![a-z])", re.IGNORECASE
)
PUBLIC_LIST = re.compile(r'^IsaName = Literal\[.*|"isa": \{"enum": .*', re.MULTILINE)


def named_sets(text):
    return INSTRUCTION_SET.findall(PUBLIC_LIST.sub("", text))


def is_in_arch(path):
    return "arch" in path.relative_to(ROOT).parts or path.name == "arch.h"


def test_no_file_outside_arch_names_an_instruction_set():
    files = [*MODULES, *PACKAGE.rglob("*.json"), *(path for path in C_SOURCES.rglob("*") if path.is_file())]
    found = {str(path.relative_to(ROOT)): named_sets(path.read_text()) for path in files if not is_in_arch(path)}
    assert len(found) > 150
    assert {name: sets for name, sets in found.items() if sets} == {}


@pytest.mark.parametrize("text", ['isa == "arm"', "is_thumb", "PT_ARM_EXIDX", "#ifdef __x86_64__", "# as on AArch64"])
def test_a_name_is_found_in_any_form(text):
    assert (len(named_sets(text)), named_sets("harmless alarm, warm")) == (1, [])


def test_what_the_folders_share_names_no_instruction_set_in_its_code():
    for path in (PACKAGE / "arch").glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        words = [node.id for node in nodes if isinstance(node, ast.Name)]
        words += [node.value for node in nodes if isinstance(node, ast.Constant) and node.value in ISAS]
        assert path.name == "__init__.py" or not named_sets(" ".join(words)), path


def test_each_architecture_is_one_folder_one_header_and_one_assembly_file():
    names = sorted(architecture.name for architecture in ARCHITECTURES)
    assert sorted(path.stem for path in (C_SOURCES / "dispatcher/arch").glob("*.S")) == names
    assert sorted(re.findall(r'"arch/(.*)\.h"', (C_SOURCES / "include/markpatch/arch.h").read_text())) == names
    assert sorted(ISAS) == sorted(IsaName.__args__)
    assert all(f'"{name}"' in PUBLIC_LIST.search((PACKAGE / "schemas/list.json").read_text())[0] for name in ISAS)


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in MODULES:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path.name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
