import json
from html.parser import HTMLParser

from tensorize.search.page import html_page
from tensorize.search.result import Trial, TunedKernel, Tuning

NAME = '</title><script src="https://example.com/x.js">&\u202e\ud800'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def tuning(history):
    kernels = (
        TunedKernel(NAME, "<key>", 2, len(history), 2.0, 1.0, {"rows": 4}),
        TunedKernel("unreached", "other", 1, 0, None, None, None),
    )
    return Tuning(len(history), 0, 1, "hardware", "host", "<db>", 1, 9.0, kernels, history=history)


HISTORY = (
    Trial("<key>", 1.0, 0.5, 1.0, 1.0),
    Trial("<key>", 2.0, None, 1.0, 1.0),
    Trial("<key>", 3.0, 2.0, 2.0, 2.0),
)


def test_each_trial_is_a_dot_and_faster_is_higher():
    page = Page(html_page(tuning(HISTORY)))
    slow, failed, fast = page.all("circle")
    assert float(failed["cy"]) > float(slow["cy"]) > float(fast["cy"])
    assert [dot["class"] for dot in (slow, failed, fast)] == ["", "failed", ""]
    assert len(page.all("svg")) == 2
    assert page.all("path")[1]["d"].endswith(f"H{fast['cx']}V{fast['cy']}")


def test_names_stay_plain_text_and_nothing_is_loaded():
    page = Page(html_page(tuning(HISTORY)))
    assert not page.all("script") and not page.all("key") and not page.all("db")
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert page.text.count(NAME[:-2] + r"\u202e\ud800") == 2


def test_a_run_without_trials_has_only_the_table():
    page = Page(html_page(tuning(())))
    assert not page.all("svg") and "2.00x" in page.text


def test_the_history_is_no_part_of_the_json():
    assert "history" not in json.dumps(tuning(HISTORY).to_json())
