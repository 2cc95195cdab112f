"""MkDocs hooks that give the site the repository's layout, so that a link works in both.

The site holds the README, the pages of docs/, and every file of the repository that they link to.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
LINK = re.compile(r"\[(?P<text>[^\[\]]*)\]\((?P<path>[\w.][\w./-]*)(?P<anchor>#[^)]*)?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replace the files that MkDocs found in docs/, and write the navigation."""
    readme = ROOT / "README.md"
    text = readme.read_text(encoding="utf-8")
    # The README ends with a table of the pages, which sets their order. Any other page goes first.
    pages = sorted(sorted(ROOT.glob("docs/*.md")), key=lambda page: text.rfind(_uri(page)))
    config.nav = [_uri(page) for page in (readme, *pages)]

    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
    for path in _with_linked_files([readme, *pages, ROOT / "docs" / "site.css"]):
        files.append(File(_uri(path), str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point a link to a folder at the folder's README, or leave only its text if there is none."""

    def rewrite(link: re.Match[str]) -> str:
        target = (ROOT / page.file.src_uri).parent / link["path"]
        if (target / "README.md").is_file():
            return f"[{link['text']}]({link['path'].rstrip('/')}/README.md{link['anchor'] or ''})"
        return link["text"] if target.is_dir() else link[0]

    return LINK.sub(rewrite, markdown)


def _with_linked_files(pages: list[Path]) -> list[Path]:
    found = list(pages)
    for page in found:  # The list grows meanwhile.
        if page.suffix == ".md":
            for link in LINK.finditer(page.read_text(encoding="utf-8")):
                target = Path(os.path.normpath(page.parent / link["path"]))
                if target.is_dir():
                    target /= "README.md"
                if target.is_file() and target.is_relative_to(ROOT) and target not in found:
                    found.append(target)
    return found


def _uri(path: Path) -> str:
    return path.relative_to(ROOT).as_posix()
