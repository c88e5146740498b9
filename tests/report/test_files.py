import csv
import dataclasses
import io
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

from tests.support.records import findings, report, timing_run, trial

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
    return report(findings(*records, **info))


def grid(**settings):
    return [
        trial([0.5, 0.8 + lr], 10 / devices**0.8, [{"forward": 5}] * devices, devices=devices, lr=lr, **settings)
        for devices in (1, 2)
        for lr in (0.01, 0.1)
    ]


def test_the_page_needs_no_other_file_and_begins_with_the_answer():
    made = files(*grid(), target=0.8, price=1.0)
    page = Page(made["report.html"])
    assert page.tags.count("svg") == 6 and [link for link in page.links if not link.startswith(("#", "data:"))] == [
        "http://127.0.0.1:5000/#/x"
    ]
    parts = ["Fastest to", "To run it again", "Each configuration", "Speedup against ideal", "Each trial", "Hardware"]
    assert sorted(parts, key=page.text.index) == parts
    assert "2025-03-01 at 12:00 UTC, and ended 5.0 min later. A device costs $1.00 an hour." in page.text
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


def test_a_timing_run_that_a_speedup_rests_on_is_shown_but_is_no_trial():
    made = files(trial([0.9], 6, devices=2), timing_run(12.3))
    (timing,), (_,) = (csv.DictReader(io.StringIO(made[name])) for name in ("timings.csv", "trials.csv"))
    assert (timing["devices"], timing["sec_per_epoch"]) == ("1", "12.3")
    for text in (Page(made["report.html"]).text, made["report.md"]):
        assert re.search(r"12\.3\b[^\n]*timing run", text) and re.search(r"12\.3\b[^\n]*timing only", text)


def test_with_four_axes_the_step_plot_tells_its_bars_apart_and_large_numbers_are_short():
    records = [
        trial(
            [0.9], 5, [{"forward": 5}], lr=1e6 / size, batch_size=size, args={"activation_function": "a" * 30, "w": w}
        )
        for size in (1, 2)
        for w in ("narrow", "wide")
    ]
    made = files(*records, trial([0.9], 5, [{"forward": 5}], args={"activation_function": "b", "w": "wide"}))
    labels = " ".join(ElementTree.fromstring(made["step.svg"]).itertext())
    assert (labels.count("args.w=narrow"), labels.count("args.w=wide")) == (2, 3)
    assert "lr=1e6" in Page(made["report.html"]).text and "1000000" not in Page(made["report.html"]).text
