"""Puts the three scripts into the wheel, as modules of tst_utils.scripts. All else is in pyproject.toml."""

from setuptools import setup
from setuptools.command.build_py import build_py

SCRIPTS = ("train_base", "train_head", "evaluate")


class BuildWithScripts(build_py):
    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        scripts = [(package, name, f"{name}.py") for name in SCRIPTS if package == "tst_utils.scripts"]
        return [*super().find_package_modules(package, package_dir), *scripts]


setup(cmdclass={"build_py": BuildWithScripts})
