"""Answers are rendered as they stream, in both browsers, and stay harmless."""

import hashlib
import json
from importlib.resources import files

import pytest

from greenroom.actors import Reasoning
from tests.host.server.console.hand import button, each
from tests.host.server.console.rig import END

pytest.importorskip("playwright.async_api")
pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

ANSWER = """# Plan
Some **bold** and `a<b`, in setup.py.

1. one

2. two
   - inner

| item | cents |
|---|--:|
| tea | 450 |

```python
if a < b:

    pay("**")
```
Title
---
> See [the docs](https://example.invalid/docs).
"""


async def test_an_answer_is_rendered_while_it_streams_and_after_a_reload(hand, rig):
    async def sees_it_rendered():
        await hand.sees("mark-down :is(h1, h2, strong)", ["Plan", "bold", "Title"])
        await hand.sees("mark-down code", ["a<b", 'if a < b:\n\n    pay("**")\n'])
        await hand.sees("mark-down [data-align=right]", ["cents", "450"])
        await hand.sees("mark-down ol > li", ["one", "twoinner"])
        await hand.sees("mark-down a", ["the docs"])

    await rig.sessions.create("a")
    await hand.visit("#/session?id=a")
    await hand.until("document.activeElement.id", "message")
    await hand.keys(*"*hi*", "Enter")
    rig.model.say(*ANSWER.splitlines(keepends=True))
    await sees_it_rendered()
    rig.model.say(END)
    await hand.sees(".message .model", ["test:puppet"])
    await hand.page.reload()
    await sees_it_rendered()
    await hand.press(button("Source"))
    await hand.sees(".message > .text", ["*hi*", ANSWER])


async def test_text_that_arrives_in_any_pieces_is_rendered_as_the_whole_would_be(hand):
    await hand.visit("#/")
    script = f"""(async (text) => {{
        const {{ markdown }} = await import("./ui/markdown.js");
        const {{ h, patch }} = await import("./ui/dom.js");
        const [growing, whole] = [h("div"), h("div")];
        document.body.append(growing, whole);
        const blocks = (it) =>
            [...it.querySelectorAll("mark-down > div > *")].map((block) => block.outerHTML);
        const wrong = [];
        for (let end = 1; end <= text.length; end++) {{
            patch(growing, markdown(text.slice(0, end), true));
            whole.replaceChildren(markdown(text.slice(0, end)));
            if (blocks(growing).join() !== blocks(whole).join()) wrong.push(end);
        }}
        return [wrong, blocks(growing).length, growing.firstChild.children.length > 5];
    }})({json.dumps(ANSWER + ANSWER.replace(chr(10), chr(13) + chr(10)))})"""
    assert await hand.read(script) == [[], 14, True]


async def test_no_html_script_link_or_remote_image_gets_through(hand, rig):
    session = await rig.sessions.create("a")
    picture = f"{rig.url}picture.png"
    lines = [
        f"<img src= {picture} ><script>document.title = 1</script><style>*{{}}</style>",
        "[a](javascript:void(0)) [b](JaVaScRiPt&#58;void(0)) <javascript:void(0)>",
        "[c](data:text/html,x) [d](#token=other) [e](v1/sessions) [f][ref] [g]()",
        f"![chart]({picture}) ![h](data:image/svg+xml,x)",
        "[ref]: vbscript:x",
    ]
    await session.add_message("assistant", "\n\n".join(lines))
    await session.add_message("assistant", '{"glob": "**/*.py", "rate": "__1.0__"}')
    await hand.visit("#/session?id=a")
    await hand.sees("mark-down a", [picture, "Image: chart"])
    await hand.sees(".message > div.text", ['{"glob": "**/*.py", "rate": "__1.0__"}'])
    tags = await hand.read(f"{each('mark-down *')}.map((it) => it.localName)")
    assert set(tags) == {"div", "p", "a"}
    assert picture not in await hand.read("performance.getEntries().map((it) => it.name)")


async def test_a_long_answer_stays_open_and_in_place_while_it_is_read(hand, rig):
    def paragraphs(start, end):
        return "".join(f"Paragraph {n}. {'word ' * 20}\n\n" for n in range(start, end))

    reading = f"{each('mark-down p')}[150]"
    turn = await (await rig.sessions.create("a")).send("go")
    await hand.visit("#/session?id=a")
    rig.model.say(Reasoning("Thinking.\n" * 20), paragraphs(0, 200))
    await hand.until(f"{each('mark-down p')}.length", 200)
    await hand.read(f"{reading}.scrollIntoView()")
    await hand.until(f"Boolean({button('Jump to latest')})")
    place = await hand.place(reading)

    rig.model.say(paragraphs(200, 500))
    await hand.until(f"{each('mark-down p')}.length", 500)
    assert await hand.place(reading) == place
    await rig.hang_up()
    rig.model.say(paragraphs(500, 501))
    await rig.start()
    await hand.until(f"{each('mark-down p')}.length", 501)
    rig.model.say(END)
    await turn.result()
    await hand.sees(".draft", [])
    assert await hand.read(f"{each('mark-down p')}.length") == 501
    assert await hand.place(reading) == place


async def test_the_shipped_library_is_the_one_that_its_licence_file_names():
    vendor = files("greenroom.server") / "console" / "vendor"
    digest = hashlib.sha256((vendor / "markdown-it.js").read_bytes()).hexdigest()
    assert f"SHA-256: {digest}" in (vendor / "markdown-it.LICENSE.txt").read_text("utf-8")
