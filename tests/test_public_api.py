"""Each exported function and class documents its parameters. Ruff checks the docstring format."""

import inspect
import re
from annotationlib import Format

import pytest

import consensus
import consensus.report

EXPORTS = {name: getattr(module, name) for module in (consensus, consensus.report) for name in module.__all__}


def get_parameter_names(target):
    if inspect.isclass(target) and issubclass(target, Exception) and not inspect.isfunction(target.__init__):
        return set()  # The built-in constructor has no signature.
    parameters = inspect.signature(target, annotation_format=Format.STRING).parameters
    return {name for name in parameters if name != "self" and not name.startswith("_")}


def parse_documented_names(docstring):
    sections = re.findall(r"^(?:Args|Attributes):\n((?: +.*\n|\n)+)", f"{docstring}\n", re.MULTILINE)
    return set(re.findall(r"^ {4}\*{0,2}(\w+)(?: \(.*?\))?:\s+\S", "".join(sections), re.MULTILINE))


@pytest.mark.parametrize("name", EXPORTS)
def test_docstring_describes_every_parameter(name):
    target = EXPORTS[name]
    docstring = inspect.getdoc(target)
    assert docstring
    if inspect.isclass(target):
        docstring += f"\n{inspect.getdoc(target.__init__)}"
    if "**options: The options of `Estimator`" in docstring:
        docstring += f"\n{inspect.getdoc(consensus.Estimator.__init__)}"
    assert get_parameter_names(target) - parse_documented_names(docstring) == set()
