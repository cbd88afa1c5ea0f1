"""MkDocs hooks. The pages link to each other as files of the repository, and these make that work on the site too."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
OUTSIDE = re.compile(r"\]\(((?:\.\./)*)\.\./((?:examples|bench|tests|scripts)/[^)]+)\)")  # a link out of docs/


def on_files(files: Files, config: Any) -> None:
    """The README is the home page, and each source file that a page links to is served as text."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    files.append(
        File.generated(
            config, "index.md", content=readme.replace("](docs/", "](").replace("(LICENSE)", "(LICENSE.txt)")
        )
    )
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "CHANGELOG.md", content=changelog.replace("](docs/", "](")))
    linked = {
        path for page in ROOT.glob("docs/**/*.md") for _, path in OUTSIDE.findall(page.read_text(encoding="utf-8"))
    }
    for path in ["LICENSE", *sorted(linked)]:
        files.append(File.generated(config, f"{path}.txt", abs_src_path=str(ROOT / path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return OUTSIDE.sub(r"](\1\2.txt)", markdown)
