import csv
import dataclasses
import io
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

from raydp.report.files import report_files
from tests.support.records import findings, trial

HOSTILE = "=cmd|</svg><script>alert(1)</script> $x^2$ [a](b)"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data


def files(*records, **info):
    made = report_files(findings(*records, **info), "id", lambda key: "run")
    return {name: content.decode() for name, content in made.items()}


def grid(**settings):
    return [
        trial([0.5, 0.8 + lr], 10 / devices**0.8, [{"forward": 5}] * devices, devices=devices, lr=lr, **settings)
        for devices in (1, 2)
        for lr in (0.01, 0.1)
    ]


def test_the_page_needs_no_other_file_and_begins_with_the_answer():
    made = files(*grid(), target=0.8, price=1.0)
    page = Page(made["report.html"])
    assert page.tags.count("svg") == 6 and all(link.startswith(("#", "data:")) for link in page.links)
    assert page.text.index("Fastest to") < page.text.index("Speedup against ideal") < page.text.index("Hardware")
    assert set(re.findall(r"\((\w+\.svg)\)", made["report.md"])) == {name for name in made if name.endswith(".svg")}
    rows = list(csv.DictReader(io.StringIO(made["trials.csv"])))
    assert [(row["devices"], row["time_to_target"]) for row in rows[::2]] == [("1", "20.0")] * 2


def test_users_text_stays_text():
    made = files(*grid(args={"note": HOSTILE}), *grid(args={"note": "plain"}), name=HOSTILE)
    page = Page(made["report.html"])
    assert "script" not in page.tags and HOSTILE in page.text
    assert "<script" not in re.sub(r"```.*?```", "", made["report.md"], flags=re.S)
    assert next(csv.DictReader(io.StringIO(made["trials.csv"])))["args.note"] == f"'{HOSTILE}"
    assert "<script>alert(1)</script> $x^2$" in "".join(ElementTree.fromstring(made["speedup.svg"]).itertext())


def test_a_sweep_in_which_nothing_ran_has_a_report():
    failed = dataclasses.replace(trial([0.5], status="failed"), started=None, speed=None, ranks=(), reason="it broke")
    assert "it broke" in files(failed)["report.html"]
