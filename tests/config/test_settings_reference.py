"""docs/settings.md is generated, and has every setting."""

import re
import runpy
from pathlib import Path

from mlxserve.config.settings import NAMES, SECTION_ONLY, Settings, flag_name

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")


def test_the_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "settings_reference.py"))
    assert script["render_page"]() == PAGE, "Run: python scripts/settings_reference.py"


def test_every_setting_has_a_description_and_one_line():
    for name in (*NAMES, *SECTION_ONLY):
        assert Settings.model_fields[name].description, name
        assert len(re.findall(rf"^- `({flag_name(name)}|{name})[` ]", PAGE, re.MULTILINE)) == 1, name
