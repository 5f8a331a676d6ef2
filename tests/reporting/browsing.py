"""What is wrong with a page, as Chromium sees it."""

# It would close an attribute, open an element, and be read as an entity or as mathtext. It cannot wrap.
MARKUP = "\"'><u class=injected>&amp;$x^$" + "W" * 60
PHONE, DESKTOP = 390, 1280
# Charts are drawn with 14-pixel text or larger, so below this scale it is under 7 pixels.
_LEAST_CHART_SCALE = 0.5

_MEASURE = """() => {
    for (const folded of document.querySelectorAll("details")) folded.open = true;
    const root = document.documentElement, images = [...document.images];
    return {
        text: document.body.innerText,
        injected: document.querySelectorAll(".injected").length,
        overhang: root.scrollWidth - root.clientWidth,
        scrollingTables: [...document.querySelectorAll(".scroll")]
            .filter(box => box.scrollWidth > box.clientWidth)
            .map(box => box.innerText.slice(0, 80)),
        belowTheFold: Math.max(
            0, (document.querySelector("#first-screen")?.getBoundingClientRect().bottom ?? 0) - innerHeight
        ),
        broken: images.filter(image => !image.naturalWidth).length,
        chartScales: images
            .filter(image => image.src.startsWith("data:image/png"))
            .map(image => image.clientWidth / image.naturalWidth),
    };
}"""


def visit(browser, path, width):
    """The page's visible text, and its faults by their kind."""
    errors, requests = [], []

    def only_the_page(route):
        if route.request.is_navigation_request() and not requests:
            route.continue_()
        else:
            route.abort()
        requests.append(route.request.url)

    with browser.new_context(viewport={"width": width, "height": 800}, offline=True) as context:
        context.route("**/*", only_the_page)
        page = context.new_page()
        # Whatever the page's own security policy blocks is reported here too.
        page.on(
            "console", lambda message: message.type in ("error", "warning") and errors.append(message.text)
        )
        page.on("pageerror", lambda error: errors.append(error.message))
        page.goto(path.as_uri())
        seen = page.evaluate(_MEASURE)
    faults = {
        "console error": errors,
        "request": requests[1:],
        "markup": seen["injected"],
        "sideways scroll": seen["overhang"],
        "broken image": seen["broken"],
        "illegible chart": [scale for scale in seen["chartScales"] if scale < _LEAST_CHART_SCALE],
    }
    if width >= DESKTOP:
        faults |= {"scrolling table": seen["scrollingTables"], "long first screen": seen["belowTheFold"]}
    return seen["text"], {kind: found for kind, found in faults.items() if found}
