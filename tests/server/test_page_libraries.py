"""The JavaScript libraries that are shipped for the page at `/`."""

import re
from hashlib import sha256
from importlib.resources import files

VENDOR = files("stoker.server.status_page") / "vendor"
LIBRARIES = {each.name: each.read_bytes() for each in VENDOR.iterdir() if each.name.endswith(".js")}


def test_each_library_is_the_file_that_its_row_records():
    rows = re.findall(r"^\| `(\S+)` .* `(\w{64})` \|$", (VENDOR / "README.md").read_text(), re.M)
    assert len(rows) == 2
    assert dict(rows) == {name: sha256(code).hexdigest() for name, code in LIBRARIES.items()}


def test_no_library_has_a_tag_that_would_move_the_end_of_an_inline_script():
    for name, code in LIBRARIES.items():
        assert not re.search(rb"(?i)</?script[\s/>]", code), name
