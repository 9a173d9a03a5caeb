import tomllib
from pathlib import Path


def test_package_list_matches_source_directories():
    """Setuptools silently omits an unlisted package from the wheel."""
    root = Path(__file__).parent.parent
    config = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    expected = {".".join(path.parent.relative_to(root).parts) for path in root.glob("consensus/**/*.py")}
    assert set(config["packages"]) == expected | {"consensus.prompts"}
