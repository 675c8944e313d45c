"""A headless Chromium driver that makes no network requests of its own."""

import json
import os
import shutil
from unittest import mock

from selenium import webdriver

CHROMIUM = shutil.which("chromium")
CHROMEDRIVER = shutil.which("chromedriver")
_FLAGS = (
    "--headless",
    "--no-sandbox",  # the sandbox does not work as root
    "--hide-scrollbars",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


class ReportBrowser(webdriver.Chrome):
    """A Chromium session with helpers for inspecting a report."""

    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = CHROMIUM
        for flag in _FLAGS:
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
        with mock.patch.dict(os.environ, SE_OFFLINE="true", SE_AVOID_STATS="true"):
            super().__init__(options, webdriver.ChromeService(CHROMEDRIVER))

    def open_page(self, path, width=1200, height=900, scheme="light"):
        # Reading clears the logs.
        self.read_request_urls()
        self.read_console_messages()
        device_metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", device_metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.get(path.as_uri())
        return self

    def read_request_urls(self):
        """Return the URLs that the page has requested since the last call."""
        events = (
            json.loads(log_entry["message"])["message"] for log_entry in self.get_log("performance")
        )
        requests = (
            event["params"] for event in events if event["method"] == "Network.requestWillBeSent"
        )
        return [
            request["request"]["url"]
            for request in requests
            if request["documentURL"].startswith("file:")
        ]

    def read_console_messages(self):
        """Return the script errors and Content Security Policy violations since the last call."""
        return [entry["message"] for entry in self.get_log("browser")]

    def select_element(self, selector):
        return self.find_element("css selector", selector)

    def find_button(self, section, label):
        return self.find_element("xpath", f"//*[@id='{section}']//button[.='{label}']")

    def evaluate_all(self, selector, expression):
        """Evaluate the JavaScript `expression` for each `element` that matches `selector`."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(element => {expression})"
        return self.execute_script(script, selector)

    def get_text(self, selector):
        return " ".join(self.evaluate_all(selector, "element.innerText")[0].split())

    def get_rows(self, selector):
        """Return the visible table rows, without their empty cells."""
        expression = (
            "element.checkVisibility() && [...element.cells].map(cell => cell.innerText.trim())"
        )
        return [
            list(filter(None, row))
            for row in self.evaluate_all(f"{selector} tr", expression)
            if row
        ]

    def get_column(self, section, title):
        column_index = self.evaluate_all(f"#{section} th", "element.textContent").index(title)
        return self.evaluate_all(
            f"#{section} tbody tr", f"element.cells[{column_index}].textContent"
        )
