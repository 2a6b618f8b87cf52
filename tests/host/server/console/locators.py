"""Finds and presses buttons with Playwright."""

import pytest

expect = pytest.importorskip("playwright.async_api").expect


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def press(target):
    """A click that has to wait scrolls its card just before it lands, and is then refused."""
    await target.hover()
    await expect(target).to_be_enabled()
    await target.click()
