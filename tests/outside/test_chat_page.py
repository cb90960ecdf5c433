"""The chat of the page at `/`, in Chromium, at the size of a desktop and of a phone."""

import base64
import queue
import re

import pytest
from support.browser import chromium, expect, last_posted, say, watched_page
from support.image_files import noise, saved
from support.mock_openai import MockOpenAI
from support.on_demand import OnDemandServer, cache_model
from support.routing import Router, Worker
from support.server import PATIENCE
from support.tiny import endless_copy
from support.vision import save_vision_checkpoint

pytestmark = pytest.mark.outside

SIZES = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {
        "viewport": {"width": 360, "height": 640},
        "is_mobile": True,
        "has_touch": True,
        "color_scheme": "dark",
    },
}
LONG_NAME = "some-organisation/A-Model-With-A-Very-Long-Name-30B-A3B-Instruct-2507-GGUF:Q4_K_"
CODE = 'def less(a, b):\n    return a < b and "&amp; <b>"  # </span>'
MARKDOWN = f"""# Title

1. **bold** and `a<b`
   - nested &amp; *slanted*

2. [a link][later], and setup.py

```python
{CODE}
```

| Left | Right |
|---|--:|
| a | 1 |

> quoted

[later]: https://example.com/page
"""

WIDE = f"{'w' * 300}\n\n```unknown\n{'x ' * 300}\n```\n\n{'|column' * 40}|\n{'|-' * 40}|"


class ScriptedModel(MockOpenAI):
    """Streams what the test has it write, when it does."""

    def __init__(self):
        super().__init__("scripted")
        self.start_over()

    def start_over(self):
        self.requests.clear()
        chunks = self._chunks = queue.SimpleQueue()
        self.misbehave = lambda handler, _: handler.stream(
            iter(lambda: chunks.get(timeout=PATIENCE), None)
        )

    def write(self, *pieces, field="content"):
        for piece in pieces:
            self._chunks.put({"choices": [{"index": 0, "delta": {field: piece}}]})

    def end(self, *pieces):
        self.write(*pieces)
        self._chunks.put({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
        self._chunks.put({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}})
        self.hang_up()

    def hang_up(self):
        self._chunks.put(None)


@pytest.fixture(scope="module")
def pages():
    """One for each size. A new page takes longer than most tests."""
    options = {"permissions": ["clipboard-read", "clipboard-write"]}
    with (
        chromium() as browser,
        watched_page(browser, **options, **SIZES["desktop"]) as desktop,
        watched_page(browser, **options, **SIZES["phone"]) as phone,
    ):
        yield {"desktop": desktop, "phone": phone}


@pytest.fixture(params=SIZES)
def page(request, pages):
    page = pages[request.param]
    yield page
    leave(page)


@pytest.fixture
def both(pages):
    """For a test whose servers are too slow to start for each size."""
    yield list(pages.values())
    for page in pages.values():
        leave(page)


@pytest.fixture(scope="module")
def routed():
    with ScriptedModel() as model, Router([model]) as router:
        yield model, router


@pytest.fixture
def model(page, routed):
    """Opens a router's page, with the scripted model behind it."""
    model, router = routed
    model.start_over()
    page.goto(router.url)
    yield model
    model.hang_up()


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Worker(save_vision_checkpoint(tmp_path_factory.mktemp("vision"), "gemma3")) as running:
        yield running


def leave(page):
    page.goto("about:blank")
    page.unroute_all()
    page.check()


def button(page, name):
    return page.get_by_role("button", name=name)


def box(page):
    return page.get_by_role("textbox", name="Message")


def problem(page):
    return page.locator("#chat-problem")


def finished(page, count=1):
    expect(page.locator(".facts")).to_have_count(count)
    return page.locator(".facts").last


def contents(page):
    return [message["content"] for message in last_posted(page)["messages"]]


def poll_now(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def hold_next_chat(page):
    """Returns what lets the request go on to the server."""
    held = []
    page.route("**/chat/completions", lambda route: held.append(route), times=1)

    def release():
        while not held:
            page.wait_for_timeout(10)
        held[0].continue_()

    return release


def set_fields(page, **values):
    button(page, "Settings").click()
    for label, value in values.items():
        page.get_by_label(label.replace("_", " ")).fill(value)


def copied(page, name):
    button(page, name).click()
    expect(button(page, name)).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def assert_it_fits(page):
    overflows = "all => all.map((each) => each.scrollWidth - each.clientWidth)"
    assert page.locator("html, #chat, #messages, #picker").evaluate_all(overflows) == [0] * 4
    assert page.evaluate("innerWidth") == page.viewport_size["width"]
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)


def test_markdown_is_formatted_and_can_be_copied(page, model):
    say(page, "A list, *please*")
    model.end(MARKDOWN)
    finished(page)
    texts = {
        "h1": ["Title"],
        "ol > li strong, li code": ["bold", "a<b"],
        "ol ul li": ["nested & slanted"],
        "a[href='https://example.com/page'][rel='noopener noreferrer']": ["a link"],
        "a": ["a link"],
        "pre .hljs-keyword": ["def", "return", "and"],
        "pre": [CODE],
        ".right": ["Right", "1"],
        "blockquote": ["quoted"],
    }
    assert {
        each: page.locator(".text").locator(each).all_text_contents() for each in texts
    } == texts
    assert copied(page, "Copy code") == CODE
    assert copied(page, "Copy answer") == MARKDOWN
    # As on plain HTTP to another machine, where a browser offers no navigator.clipboard.
    page.evaluate("navigator.clipboard.writeText = undefined")
    assert copied(page, "Copy question") == "A list, *please*"


def test_html_stays_text_links_run_nothing_and_images_are_not_loaded(page, model):
    literal = [
        '<img src=x onerror="document.title=1"><script>document.title=1</script><b>b</b>',
        "[a](javascript:document.title=1) [b](JaVaScRiPt:1) [c](data:text/html,x) <vbscript:1>",
        "[d](/metrics) ![e](data:image/png;base64,AAAA)",
    ]
    picture = f"{model.url}/picture.png"
    say(page, literal[0])
    model.end("\n\n".join([*literal, f"![cat]({picture})", '```"><b>\n<b>\n```', "*" * 9000]))
    finished(page)
    assert page.locator(".user").text_content() == literal[0]
    assert page.locator(".text p").all_text_contents() == [*literal, "[image: cat]"]
    assert page.locator(".text a").get_attribute("href") == picture
    assert page.locator("#messages").locator("img, script, b").count() == 0


def test_a_streamed_answer_changes_only_at_its_end_and_ends_as_a_whole_one(page, model):
    say(page, "In pieces")
    text = f"{MARKDOWN}\n```js\n{'const a = `<${b}>`;' * 3}\n" + "let n = 1; // more\n" * 150
    model.write(text[:-900])
    code = page.locator(".text pre").last
    expect(code).to_contain_text("let n")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.text li strong'))")
    code.evaluate("pre => { window.kept = pre.querySelector('span') }")
    model.write(*re.findall(".{1,30}", text[-900:], re.S))
    expect(code).to_have_text(text.partition("```js")[2])
    assert page.locator(".text h1, .text table, .text pre").count() == 4
    model.end()
    finished(page)
    assert page.evaluate("[String(getSelection()), kept.isConnected]") == ["bold", True]

    say(page, "At once")
    model.end(text)
    finished(page, 2)
    streamed, whole = (each.inner_html() for each in page.locator(".text").all())
    assert streamed == whole


def test_reasoning_is_folded_and_not_sent_back(page, model):
    say(page, "Think")
    model.write("Let me **see**", field="reasoning_content")
    expect(page.locator("summary")).to_have_text("Thinking…")
    expect(page.locator("summary")).to_be_visible()
    expect(page.get_by_text("Let me")).to_be_hidden()
    page.locator("summary").press("Enter")
    model.write(" more", field="reasoning_content")
    expect(page.get_by_text("Let me see more")).to_be_visible()
    model.end("Done")
    finished(page)
    expect(page.locator("summary")).to_contain_text("Thought for")
    say(page, "Again")
    model.end("Plain")
    finished(page, 2)
    assert contents(page) == ["Think", "Done", "Again"]
    expect(page.locator("summary").last).to_be_hidden()


def test_the_view_follows_the_answer_to_a_tall_message_until_the_reader_scrolls(page, model):
    say(page, "line\n" * 100)
    model.write("First\n\n" + "filler\n\n" * 40 + "Second")
    expect(page.get_by_text("Second", exact=True)).to_be_in_viewport()

    log = page.get_by_role("log")
    top = log.evaluate("log => log.scrollTop -= 30")
    model.write("\n\nfiller" * 40 + "\n\nThird")
    expect(page.get_by_text("Third")).to_be_attached()
    assert log.evaluate("log => log.scrollTop") == top

    button(page, "Latest").click()
    box(page).fill("typing\n" * 20)  # which takes room from the conversation
    model.end("\n\nfiller" * 40)
    expect(finished(page)).to_be_in_viewport()


def test_a_double_click_on_send_gives_one_whole_answer(page, model):
    box(page).fill("Several\nlines\nthat shrink the box")
    place = button(page, "Send").bounding_box()
    middle = place["x"] + place["width"] / 2, place["y"] + place["height"] / 2
    page.mouse.dblclick(*middle)
    model.write("One")
    expect(page.locator(".text")).to_have_text("One")
    page.mouse.click(*middle)  # a slow second click, or a tap
    model.end(" whole answer")
    expect(finished(page)).not_to_contain_text("stopped")
    expect(page.locator(".text")).to_have_text("One whole answer")
    assert len(model.requests) == 1


def test_the_box_grows_and_the_page_fits(page, model):
    heights = []
    for num_lines in (1, 6, 200):
        box(page).fill("\n".join(["line"] * num_lines))
        heights.append(box(page).bounding_box()["height"])
        is_whole = box(page).evaluate("box => box.scrollHeight <= box.clientHeight")
        assert is_whole == (num_lines < 200)
    assert heights[0] < heights[1] < heights[2]
    button(page, "Settings").click()
    assert_it_fits(page)

    say(page, WIDE)
    model.end(WIDE)
    finished(page)
    assert box(page).bounding_box()["height"] == heights[0]
    assert_it_fits(page)

    page.get_by_role("link", name="Figures").click()
    expect(page.locator("#rows")).to_be_in_viewport()
    expect(box(page)).to_be_hidden()
    page.get_by_role("link", name="Chat").click()
    expect(page.locator("#rows")).to_be_hidden()
    assert_it_fits(page)


def test_the_keyboard_reaches_everything_sends_and_stops(page, model):
    expect(box(page)).to_be_visible()
    reached = []
    for _ in range(10):
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.id"))
    controls = ["model", "show-settings", "clear", "messages", "message", "attach", "send"]
    assert reached[3:] == controls

    box(page).press_sequentially("a")
    has_keys = not page.evaluate("navigator.maxTouchPoints")
    page.keyboard.press("Shift+Enter" if has_keys else "Enter")
    page.keyboard.type("b")
    (box(page) if has_keys else button(page, "Send")).press("Enter")
    model.write("Half")
    expect(page.locator(".text")).to_have_text("Half")
    page.keyboard.press("Escape")
    expect(finished(page)).to_contain_text("stopped")
    assert contents(page) == ["a\nb"]


def test_a_message_without_an_answer_returns_unless_it_was_cleared(page, model):
    model.misbehave = lambda handler, _: handler.reply(400, {"error": {"message": "no"}})
    hold_next_chat(page)
    say(page, "Stopped early")
    button(page, "Stop").click()
    expect(box(page)).to_have_value("Stopped early")
    expect(page.get_by_role("log")).to_be_empty()

    hold_next_chat(page)
    button(page, "Send").click()
    button(page, "Clear").click()
    expect(button(page, "Send")).to_be_enabled()
    expect(box(page)).to_have_value("")
    expect(problem(page)).to_be_hidden()


def test_a_refused_text_is_left_out_while_the_user_types_on(page, worker):
    page.goto(worker.url)
    set_fields(page, Max_tokens="2")
    release = hold_next_chat(page)
    say(page, "é" * 2000)
    page.keyboard.type("Next")
    release()
    expect(problem(page)).to_contain_text("tokens")
    expect(page.get_by_role("log")).to_be_empty()
    expect(box(page)).to_have_value("Next")

    button(page, "Restore message").click()
    expect(box(page)).to_have_value("é" * 2000 + "\n\nNext")
    say(page, "Next")
    expect(finished(page)).to_contain_text("tokens in")
    expect(problem(page)).to_be_hidden()
    assert contents(page) == ["Next"]


def test_the_system_prompt_and_settings_are_checked_and_sent(page, worker):
    page.goto(worker.url)
    typed = {"Temperature": " 0,5 ", "Top-p": "1.5", "Top-k": "4", "Min-p": ".1", "Seed": "7"}
    set_fields(page, System_prompt="Be brief", Repetition_penalty="1.1", Max_tokens="3", **typed)
    page.get_by_label("Thinking").select_option("off")
    button(page, "Settings (9)").click()
    say(page, "Hello")
    expect(problem(page)).to_have_text("Top-p must be a number from 0 to 1.", use_inner_text=True)
    expect(page.get_by_label("Top-p")).to_be_focused()
    page.get_by_label("Top-p").fill("")
    button(page, "Send").click()
    expect(finished(page)).to_contain_text("3 out")
    assert last_posted(page) == {
        "model": "tiny",
        "messages": [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": "Hello"},
        ],
        "temperature": 0.5,
        "top_k": 4,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "max_tokens": 3,
        "seed": 7,
        "chat_template_kwargs": {"enable_thinking": False},
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def choose_files(page, files):
    with page.expect_file_chooser() as chooser:
        button(page, "Add image").click()
    given = [
        {"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()
    ]
    chooser.value.set_files(given)


def drop_file(page, name, data, size=0):
    """The browser pads the file to `size`."""
    make = """([name, bytes, size]) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File([Uint8Array.from(bytes), new Uint8Array(size)], name));
      return transfer;
    }"""
    transfer = page.evaluate_handle(make, [name, list(data), max(0, size - len(data))])
    page.dispatch_event("#messages", "drop", {"dataTransfer": transfer})


def test_images_are_chosen_pasted_and_dropped(page, worker):
    page.goto(worker.url)
    set_fields(page, Max_tokens="1")
    png, jpeg, webp = (saved(noise(n), kind) for n, kind in enumerate(["PNG", "JPEG", "WEBP"]))
    choose_files(page, {"misnamed.png": jpeg, "notes.png": b"text", "cut.png": png[:20], "x": png})
    expect(problem(page)).to_contain_text(
        "notes.png is not a PNG, JPEG, WebP or GIF image. cut.png is broken."
    )
    button(page, "Remove x").click()
    drop_file(page, "huge.png", png, 12 * 2**20 + 1)
    expect(problem(page)).to_contain_text("huge.png is larger than 12 MiB")
    drop_file(page, "large.png", png, 12 * 2**20)
    expect(problem(page)).to_contain_text("large.png does not fit")
    drop_file(page, "dropped.webp", webp)
    page.evaluate(
        """(bytes) => navigator.clipboard.write([new ClipboardItem({
          "image/png": new Blob([Uint8Array.from(bytes)], { type: "image/png" }),
        })])""",
        list(png),
    )
    box(page).press("Control+V")
    expect(page.locator("#attached img")).to_have_count(3)
    say(page, "Which?")
    expect(finished(page)).to_contain_text("tokens in")
    assert page.locator(".question img").count() == 3
    assert page.locator("#attached img").count() == 0
    ((*images, text),) = contents(page)
    chosen, dropped, pasted = (each["image_url"]["url"] for each in images)
    assert chosen == f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    assert dropped == f"data:image/webp;base64,{base64.b64encode(webp).decode()}"
    assert pasted.startswith("data:image/png;base64,")
    assert text == {"type": "text", "text": "Which?"}


def test_a_request_that_is_too_large_is_not_sent(pages, routed):
    page = pages["desktop"]
    page.goto(routed[1].url)
    expect(box(page)).to_be_visible()
    drop_file(page, "large.png", saved(noise(0)), 12 * 2**20)
    say(page, "Look")
    expect(problem(page)).to_contain_text("16 MiB")
    expect(button(page, "Remove large.png")).to_be_visible()
    assert {each.method for each in page.requests} == {"GET"}
    leave(page)


def test_the_picker_and_the_errors_follow_a_server_that_restarts(both, tiny_llama, tmp_path):
    first, second = LONG_NAME + "M", LONG_NAME + "S"
    endless = endless_copy(tiny_llama, tmp_path / "model")
    with Worker(endless, name=first) as server, server.switched("slow"):
        for page in both:
            page.goto(server.url)
            say(page, "Hello")
            expect(page.locator(".text")).not_to_be_empty()
    for page in both:
        expect(finished(page)).to_contain_text("failed")
        expect(problem(page)).to_contain_text("broke before the answer ended")
        button(page, "Clear").click()
        say(page, "Again")
        expect(problem(page)).to_contain_text(f"127.0.0.1:{server.port} cannot be reached")
        expect(page.get_by_role("status")).to_have_text("Unreachable")
        assert_it_fits(page)

    with Worker(tiny_llama, "--port", server.port, name=second):
        for page in both:
            poll_now(page)
            expect(page.get_by_role("alert")).to_have_count(0)
            expect(page.locator("#model option")).to_have_text([second])
            expect(page.locator("#model-name")).to_have_text(second)
            expect(page.locator("#model-note")).to_have_text(f"{first} is no longer served.")
            assert_it_fits(page)  # so the name is whole
            set_fields(page, Max_tokens="1")
            button(page, "Send").click()
            expect(finished(page)).to_contain_text(second)
            assert contents(page) == ["Again"]


def test_the_picker_offers_what_is_on_disk_and_a_message_loads_it(both, tiny_llama, tmp_path):
    names = ["acme/a", "acme/b"]
    with OnDemandServer(tmp_path, "--max-loaded-models", 1) as server:
        both[0].goto(server.url)
        expect(both[0].locator("#model-note")).to_contain_text("stoker pull")
        for name in names:
            cache_model(tmp_path, name, tiny_llama)
        for page, name in zip(both, names, strict=True):
            page.goto(server.url)
            page.get_by_label("Model", exact=True).select_option(name)
            expect(page.locator("#model-note")).to_contain_text("Not loaded.")
            set_fields(page, Max_tokens="1")
            say(page, "Hello")
            expect(finished(page)).to_contain_text(f"{name} · loaded in ")
            assert server.loaded() == {name}
            expect(page.locator("optgroup[label=Loaded] option")).to_have_text([name])
            expect(page.locator("#model-note")).to_be_empty()
            expect(page.locator("#rows th")).to_have_text([name])
            expect(page.locator("#tiles [data-figure=hits] .value")).to_have_text("0%")
            assert_it_fits(page)
        expect(both[0].locator("#model-note")).to_contain_text("Not loaded.")  # it has made way


def test_no_other_model_answers_for_one_whose_workers_are_out(page, model, routed):
    page.get_by_label("Model", exact=True).select_option("scripted")
    fleet = routed[1].get("/workers").json
    fleet["workers"][0] |= {"healthy": False, "problem": "it does not answer"}
    page.route("**/workers", lambda route: route.fulfill(json=fleet))
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "other"}]}))
    poll_now(page)
    expect(page.locator("#model option")).to_have_text(["other", "scripted"])
    expect(page.locator("#model-note")).to_have_text("Its workers are out.")
    expect(page.get_by_label("Model", exact=True)).to_have_value("scripted")
