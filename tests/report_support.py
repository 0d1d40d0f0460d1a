"""Write and parse HTML reports."""

from collections import defaultdict
from html.parser import HTMLParser

import sparkred


class ParsedReport(HTMLParser):
    """An HTML report. `report[section_id]` is the text of a section; "top" is the text before the first section.

    Attributes:
        tags: `(name, attributes)` for each start tag.
        chart_labels: The contents of the SVG `text` elements, by section id.
    """

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.chart_labels = defaultdict(list)
        self._words_by_section = defaultdict(list)
        self._section_id = "top"
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "section":
            self._section_id = dict(attributes)["id"]

    def handle_data(self, data):
        self._words_by_section[self._section_id] += data.split()
        if self.lasttag == "text" and data.strip():
            self.chart_labels[self._section_id].append(data)

    def __getitem__(self, section_id):
        return " ".join(self._words_by_section[section_id])

    @property
    def tag_names(self):
        return {tag for tag, _ in self.tags}

    @property
    def section_ids(self):
        return [attributes["id"] for tag, attributes in self.tags if tag == "section"]


def write_and_parse_report(output_directory, result, **options):
    """Write the report of `result` to `output_directory`, and return it as a `ParsedReport`."""
    sparkred.report(result, output=output_directory / "page.html", overwrite=True, **options)
    return ParsedReport(output_directory / "page.html")
