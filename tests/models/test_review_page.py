"""The review page keeps what a person meant."""

import shutil
from pathlib import Path

import pytest

import url_models as um
from tests.models.browser import Browser
from tests.models.helpers import write_classes
from tests.models.stand_ins import use_bag_of_words

pytestmark = pytest.mark.needs("selenium")
ENTER, TAB, ESCAPE, BACKSPACE, RIGHT = "\ue007", "\ue004", "\ue00c", "\ue003", "\ue014"  # WebDriver's codes


@pytest.fixture
def page(teachers, tmp_path, monkeypatch, chromium):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("support"), {"banana": 5, "orange_bell_pepper": 5})
    Path("new").mkdir()
    shutil.move("support/banana/04.png", "new/first.png")
    shutil.move("support/orange_bell_pepper/04.png", "new/second.png")
    shutil.copy("support/banana/00.png", "support/orange_bell_pepper/twin.png")
    return Browser(chromium, um.FewShotClassifier(teachers[0]).fit("support").review("new"))


@pytest.fixture
def several(tmp_path, monkeypatch, chromium):
    monkeypatch.chdir(tmp_path)
    use_bag_of_words(monkeypatch)
    texts = [f"{words} {number}" for words in ("red van", "red pear", "blue van") for number in range(3)]
    model = um.TextClassifier().fit(texts, [text.split()[:2] for text in texts[:-1]] + [["pear"]])
    return Browser(chromium, model.review(["Dear team,\nred van"]))


def test_a_label_is_completed_only_on_request(page):
    page.type("first.png", "orange", ENTER)
    page.type("second.png", "orange_", TAB, ENTER)
    assert (page.labels("first.png"), page.labels("second.png")) == ("orange new class", "orange_bell_pepper")


def test_half_a_word_is_never_a_class(page):
    page.click("second.png", ".accept")
    page.type("first.png", "ora")
    page.driver.find_element("id", "save").click()
    assert page.labels("first.png") == "unlabelled" and "Not saved yet" in page.card("first.png").text
    page.press(ESCAPE)
    assert "first.png" not in page.saved().read_text()


def test_work_is_offered_again_even_after_a_download(page):
    page.type("first.png", "kiwi", ENTER)
    page.saved()
    page.driver.refresh()
    assert page.labels("first.png") == "kiwi new class"
    assert page.driver.find_element("id", "status").text == "1 change, kept from before"


def test_copies_share_a_correction(page):
    page.type("twin.png", "banana", ENTER)
    page.type("banana/00.png", "banana", ENTER)
    assert page.labels("twin.png").endswith("banana")


def test_stray_clicks_and_keys_change_nothing(page):
    from selenium.webdriver import ActionChains

    page.open_the_rest()
    page.press(RIGHT)
    assert page.driver.execute_script("return Boolean(document.activeElement.closest('details figure'))")
    page.press(BACKSPACE)
    assert page.driver.find_element("id", "status").text == ""
    drop = page.card("banana/02.png").find_element("css selector", ".drop")
    page.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", drop)
    ActionChains(page.driver).double_click(drop).perform()
    assert page.labels("banana/02.png").endswith("dropped")


@pytest.mark.parametrize("typed", ["None", "#N/A", "['a', 'b']", "_"])
def test_what_add_would_refuse_is_not_taken(page, typed):
    page.type("first.png", typed, ENTER)
    assert (
        page.labels("first.png") == "unlabelled" and page.card("first.png").find_element("css selector", ".hint").text
    )
    page.press(ESCAPE, "Orange bell pepper", ENTER)
    assert page.labels("first.png") == "orange_bell_pepper"


def test_search_and_filter(page):
    from selenium.webdriver.support.select import Select

    def shown():
        figures = page.driver.find_elements("tag name", "figure")
        return {figure.find_element("tag name", "small").text for figure in figures if figure.is_displayed()}

    page.driver.find_element("id", "search").send_keys("02.PNG")
    assert shown() == {"support/banana/02.png", "support/orange_bell_pepper/02.png"}
    Select(page.driver.find_element("id", "class")).select_by_value("banana")
    assert shown() == {"support/banana/02.png"}


def test_several_labels_survive_a_second_enter_and_a_click_after_typing(several):
    assert several.card("Dear team").find_element("tag name", "blockquote").text == "Dear team,\nred van"
    several.type("Dear team", "kiwi, lemon", ENTER)
    assert several.labels("Dear team") == "unlabelled"
    several.press(ESCAPE, "blue", ENTER, "pear", ENTER, ENTER)
    assert several.labels("Dear team") == "blue ×pear ×"
    several.type("Dear team", "van")
    several.click("Dear team", ".labels button")
    assert several.labels("Dear team") == "pear ×"
    assert '"van"' in several.saved().read_text()
    assert "Wrongly given" in several.driver.find_element("tag name", "main").text
