"""Packaging. Every fact about the project comes from settings.ini, which nbdev reads too."""

from configparser import ConfigParser
from pathlib import Path
from shutil import copy, copytree, ignore_patterns, rmtree

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]


class BuildWithProject(build_py):
    "Put what `knreader notebooks` hands out into the wheel."

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            rmtree(project := Path(self.build_lib, "knreader", "project"), ignore_errors=True)
            for folder in ("nbs", "docs", "results", "figures"):
                copytree(folder, project / folder, ignore=ignore_patterns(".*"))
            for file in ("README.md", "CHANGELOG.md", "LICENSE"):
                copy(file, project)


setup(
    cmdclass={"build_py": BuildWithProject},
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"],
    license="Apache-2.0",
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["knreader", "knreader.*"]),
    package_data={
        "knreader": [
            "py.typed",
            "kernels/*.cpp",
            "labels/*",
            "sample/*",
            "sample/*/*",
            "plans/*",
            "templates/*",
            "weights/*",
        ]
    },
    install_requires=settings["requirements"].split(),
    extras_require={"dev": settings["dev_requirements"].split()},
    entry_points={
        "console_scripts": ["knreader = knreader.cli:main"],
        "papermill.engine": ["knreader = knreader.launch:NotAnEngine"],
    },
)
