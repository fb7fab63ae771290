"""Does the whole job in the system's Chromium, against the real command."""

from pathlib import Path

import pytest

from experiments.common.browser import chromium, find_chromium, label_server
from fsljax import Classifier

pytest.importorskip("aiohttp")
expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.skipif(not find_chromium(), reason="needs Chromium: apt-get install chromium")

MARKUP = '<img src=x onerror="alert(1)">'


def labels():
    return dict(line.split(",")[:2] for line in Path("labels.csv").read_text().splitlines()[1:])


def test_from_an_unlabelled_pile_to_sorted_folders(pile, tiny, write_photo):
    expect.set_options(timeout=30_000)
    arguments = "pile", "--labels", "labels.csv", "--backbone", tiny
    with chromium() as browser:
        page, faults = browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        keys, current = page.keyboard, page.locator("#grid .card[aria-current=true]")

        def wait_for(count, total=24):
            expect(page.locator("#progress")).to_have_text(f"{count} of {total} labelled")

        def go_to(name):
            """Moves the cursor to a photo with the arrow keys."""
            names = page.locator("#grid .name").all_inner_texts()
            steps = names.index(name) - names.index(current.locator(".name").inner_text())
            for _ in range(abs(steps)):
                keys.press("ArrowRight" if steps > 0 else "ArrowLeft")

        def first(colour):
            return page.locator("#grid .card:not(.labelled) .name", has_text=colour).first.inner_text()

        def type_class(name):
            keys.press("t")
            keys.type(name)
            keys.press("Enter")

        # The first sitting uses the keyboard alone.
        with label_server(*arguments) as address:
            page.goto(address)
            expect(page.locator("#grid .card")).to_have_count(20)
            keys.press("j")  # The keys still work after a visit to the field of an empty gallery.
            expect(page.locator("#empty")).to_be_visible()
            for key in "t", "Escape", "k":
                keys.press(key)
            expect(page.locator("#grid[aria-busy=false] .card")).to_have_count(20)
            for count, (colour, name) in enumerate(
                {"blue": "blue", "green": MARKUP, "red": "red"}.items(), 1
            ):
                go_to(first(colour))
                type_class(name)
                wait_for(count)
            go_to(green := first("green"))
            expect(current.locator(".answer")).to_contain_text(f"{MARKUP}?")
            keys.press("v")
            expect(page.locator("#nearest .answer").first).to_have_text(MARKUP)
            keys.press("Enter")
            wait_for(4)
            keys.press("Escape")
            assert not page.locator("img[onerror]").count()
            expect(page.locator("#accuracy")).to_contain_text("1 of the last 1")

            keys.press("j")
            keys.press("j")
            expect(page.locator("#title")).to_have_text(MARKUP)
            keys.press("r")
            keys.type("green")
            keys.press("Enter")
            expect(page.locator("#title")).to_have_text("green")
            expect(page.locator("#grid[aria-busy=false] .card")).to_have_count(6)
            wrong = current.locator(".name").inner_text()
            keys.press("1")
            wait_for(5)
            assert (labels()[green], labels()[wrong]) == ("green", "blue")
            keys.press("z")
            wait_for(4)
            expect(current.locator(".name")).to_have_text(wrong)
            keys.press("3")  # The same photo gets another wrong label, which outlives the server.
            wait_for(5)
            assert labels()[wrong] == "red"

            Path("labels.csv").write_text("path,label\n")  # A spreadsheet saves what it read at the start.
            page.evaluate("dispatchEvent(new Event('focus'))")
            expect(page.locator("#outside")).to_contain_text("removing 5 labels")
            keys.press("z")
            wait_for(5)
            keys.press("s")
            keys.press("Enter")
            expect(page.locator("#saved")).to_contain_text("24 placed")
            assert Path("labels-sorted/red", wrong).exists()
            page.goto("about:blank")

        write_photo(pile / "blue-late.png", "blue", 30)
        with label_server(*arguments) as address:
            page.goto(address)
            wait_for(5, 25)
            page.locator("#classes .open", has_text="red").click()
            page.locator("#show-labelled").click()
            expect(page.locator("#grid[aria-busy=false] .card")).to_have_count(2)
            page.get_by_label(f"Select {wrong}").click()
            page.get_by_label("Label as green").click()
            expect(page.locator("#show-labelled")).to_have_text("1 labelled")
            page.locator("#classes .open", has_text="blue").click()
            expect(page.locator("#grid[aria-busy=false] .card")).to_have_count(8)
            page.locator("#select-all").click()
            page.locator("#confirm").click()
            wait_for(13, 25)
            page.locator("#open-save").click()
            messages = {
                "Sorted folders": "taken out of their earlier folders",
                "Answers": "answers.csv",
                "Classifier": "classifier.npz",
            }
            for button, message in messages.items():
                page.get_by_role("button", name=button).click()
                expect(page.locator("#saved")).to_contain_text(message)
        assert not faults

    sorted_photos = {path.name: path.parent.name for path in Path("labels-sorted").glob("*/*")}
    assert len(list(Path("labels-sorted").glob("*/*"))) == 25
    assert sorted_photos.keys() == {path.name for path in pile.iterdir()}
    assert all(name.startswith(folder) for name, folder in sorted_photos.items())
    assert len(Path("labels-answers.csv").read_text().splitlines()) == 26
    assert len(Classifier.load("labels-classifier.npz").photos) == 13
