"""A review page in a browser, as a person uses it."""

import time
from pathlib import Path

import pytest


class Browser:
    def __init__(self, driver, review):
        self.driver, self.folder = driver, Path("downloads").resolve()
        driver.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(self.folder)})
        driver.get(review.save("review.html").resolve().as_uri())
        driver.execute_script("localStorage.clear()")
        driver.refresh()

    def card(self, name):
        cards = self.driver.find_elements("tag name", "figure")
        return next(card for card in cards if name in card.get_attribute("textContent"))

    def click(self, name, control):
        target = self.card(name).find_element("css selector", control)
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", target)
        target.click()

    def press(self, *keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.driver).send_keys(*keys).perform()

    def saved(self):
        self.driver.find_element("id", "save").click()
        for _ in range(600):
            if (file := self.folder / "corrections.csv").exists() and file.stat().st_size:
                assert self.driver.title == "Classifier review" and not self.driver.get_log("browser")
                return file
            time.sleep(0.05)
        pytest.fail("nothing was downloaded")

    def labels(self, name):
        return self.card(name).find_element("css selector", ".labels").get_attribute("textContent")

    def type(self, name, *keys):
        self.click(name, "input")
        self.press(*keys)

    def open_the_rest(self):
        self.driver.find_element("tag name", "summary").click()
