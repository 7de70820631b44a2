import re
from pathlib import Path

import pytest
import yaml

from nightrun.config.load import config_from
from nightrun.config.reference import reference

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_page_is_the_one_that_the_schema_gives():
    assert (ROOT / "docs" / "config.md").read_text() == reference(), "run `make docs`"


def test_every_key_is_explained():
    assert not re.findall(r"^\| `([^`]+)` \|[^|]*\|  \|", reference(), re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    "name", ["data", "chat-data", "fine-tuning", "mixing", "preferences", "streaming", "tokenizers", "validation"]
)
def test_the_examples_of_sources_are_valid(name, tmp_path):
    for example in re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / f"{name}.md").read_text(), re.DOTALL):
        config_from({"run_dir": str(tmp_path / "run")} | yaml.safe_load(example))
