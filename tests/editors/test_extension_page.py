"""What a new user sees of the extension in real VS Code, before any code is open."""

import pytest
from playwright.sync_api import expect

from programs import write_files

pytestmark = pytest.mark.thorough


def expect_loaded(picture):
    expect(picture).to_be_visible()
    expect(picture).not_to_have_js_property("naturalWidth", 0)


def test_the_page_and_the_walkthrough_show_with_no_network(code_server, browser, tmp_path):
    with code_server.window(browser, write_files(tmp_path / "empty", {"notes.txt": ""})) as window:
        window.open("notes.txt")
        window.command("Extensions: Show Installed Extensions")
        window.page.locator(".extension-list-item:visible", has_text="gradsight").first.click()
        expect_loaded(window.page.locator(".extension-editor .header img.icon"))
        expect(window.preview().get_by_role("heading", name="Silencing a finding")).to_be_attached()

        window.command("View: Toggle Primary Side Bar Visibility")
        window.command("Welcome: Open Walkthrough...")
        window.input.fill("gradsight")
        window.choice("Get started with gradsight").click()
        expect_loaded(window.page.locator('.getting-started-media img[srcset*="screenshot.png"]'))
        window.page.locator(".getting-started-step", has_text="See what each loss trains").click()
        expect_loaded(window.page.locator('.getting-started-media img[srcset*="flow.png"]'))
