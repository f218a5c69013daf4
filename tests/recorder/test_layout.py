"""How the Python package is divided, which is what keeps a new signal or framework to one file."""

import ast
import re
from pathlib import Path

import traintape
from harness import python

PACKAGE = Path(traintape.__file__).parent


def trees(pattern):
    found = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.glob(pattern)}
    assert found
    return found


def imports(tree):
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}


def test_the_package_has_at_most_ten_modules_at_its_top():
    modules = {path.name.partition(".")[0] for path in PACKAGE.iterdir() if path.suffix in (".py", ".pyi", ".so")}
    assert "__init__" in modules and len(modules) <= 10, modules


def test_no_module_imports_a_signal_or_an_integration():
    for path, tree in trees("**/*.py").items():
        # The package's own `__init__` names the callbacks for type checkers.
        if path != Path("__init__.py"):
            named = [
                name for name in imports(tree) if re.match(r"traintape\._(signals|integrations)\.[a-z]\w*\.", name)
            ]
            assert named == [], path


def test_no_source_of_events_records_a_signal():
    for path, tree in trees("_capture/*.py").items():
        assert "traintape._native.Signal" not in imports(tree), path


def test_importing_and_recording_import_no_library_of_an_integration(path):
    program = f"""
import sys, traintape
assert not hasattr(traintape, "nothing") and "torch" not in sys.modules
import torch
with traintape.record(model := torch.nn.Linear(2, 2), None, {str(path)!r}, strict=True):
    model(torch.ones(3, 2)).sum().backward()
assert not hasattr(traintape, "NoSuchCallback") and "traintape._integrations.lightning" in sys.modules
libraries = "accelerate deepspeed lightning pytorch_lightning tensorboard tensorboardX transformers wandb"
print(sorted({{*libraries.split(), "torch.distributed.fsdp", "torch.distributed.tensor"}} & sys.modules.keys()))
"""
    assert python("-c", program).stdout == "[]\n"


def private_names(tree):
    """Those in strings, and the attributes of anything but `self`."""
    for node in ast.walk(tree):
        is_attribute = isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        name = node.attr if is_attribute else node.value if isinstance(node, ast.Constant) else None
        if isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name):
            yield name


def test_private_names_of_pytorch_are_in_one_module_except_for_these():
    files = trees("_[!_]*/*.py") | trees("_[!_]*.py")
    holders = ("_torch.py", "_integrations", "_checks")
    used = {name for path, tree in files.items() if path.parts[0] not in holders for name in private_names(tree)}
    of_python = {"_current_frames", "_fields", "_getframe", "_replace"}
    of_this_package = {
        "_address",
        "_attributes",
        "_call_otherwise",
        "_close",
        "_context",
        "_given",
        "_session",
        "_storage",
    }
    not_of_pytorch = {"_Patch", "_loss", "_optimizer", "_traintape", "_traintape_call"}
    of_tensors, of_modules = {"_base", "_indices", "_values", "_version"}, {"_buffers", "_modules", "_parameters"}
    assert used - of_python - of_this_package - not_of_pytorch == of_tensors | of_modules
