// What the TensorRT tab and the badges share: reading controls, and asking the server.
// The server decides and renders everything (trt_ext/webui/tab/live.py); the page asks and shows.
const trtExt = (() => {
    const find = (selector) => gradioApp().querySelector(selector);
    const findAll = (selector) => [...gradioApp().querySelectorAll(selector)];
    const isShown = (element) => Boolean(element?.offsetParent) && !document.hidden;

    // Of any Gradio control with a single value.
    function read(control) {
        const input = control?.querySelector("[type=radio]:checked") ?? control?.querySelector("textarea, input");
        if (input?.type === "number") return Number(input.value);
        return input?.type === "checkbox" ? input.checked : input?.value ?? "";
    }

    const value = (id) => read(find(`#${id}`));
    const number = (id) => Number(value(id)) || 0;
    const selected = (id) => findAll(`#${id} .token > span`).map((token) => token.textContent);

    function fill(element, html) {
        if (!element || element.trtHtml === html) return;
        const open = [...element.querySelectorAll("details")].map((details) => details.open);
        element.innerHTML = element.trtHtml = html;
        element.querySelectorAll("details").forEach((details, index) => {
            details.open = Boolean(open[index]);
        });
    }

    function show(answer) {
        for (const [name, html] of Object.entries(answer)) fill(find(`[data-trt=${name}]`), html);
    }

    // With --api, a request that reaches the WebUI at the wrong moment of its start crashes it.
    // So once it is gone, a page that was left open keeps quiet until it is used again.
    // Meanwhile it shows nothing that may have stopped being true.
    let gone = false;
    function giveUp(status) {
        gone = true;
        const text = status === 401 ?
            "Your login has ended. Reload the page, and log in again." :
            `The WebUI ${status ? "answered with an error; see its console" : "did not answer"}. Click here to try again.`;
        findAll("[data-trt]:not([data-trt=result]), .trt-badge-place").forEach((place) => fill(place, ""));
        show({connection: `<div class="trt-note trt-red">${text}</div>`});
        gradioApp().dispatchEvent(new Event("trt-gone"));
    }

    async function ask(name, details = {}) {
        const root = window.gradio_config?.root || location.origin + location.pathname;
        const response = await fetch(`${root.replace(/\/$/, "")}/run/trt_ext`, {
            method: "POST",
            headers: {"Content-Type": "application/json"},
            body: JSON.stringify({data: [JSON.stringify([name, details])]}),
        }).catch(() => null);
        if (!response?.ok) giveUp(response?.status);
        if (gone) throw new Error("the WebUI is gone");
        show({connection: ""});
        return JSON.parse((await response.json()).data[0]);
    }

    // One request at a time, and always one more after the last call, so the newest values win.
    function coalesced(work) {
        let running = false;
        let again = false;
        return async function run() {
            if (gone) return;
            again = running;
            if (running) return;
            running = true;
            try {
                await new Promise((resolve) => setTimeout(resolve)); // Gradio copies a slider to its number
                await work();
            } catch (error) {
                console.debug("TensorRT:", error);
            }
            running = false;
            if (again) run();
        };
    }

    onUiLoaded(() => {
        for (const use of ["pointerdown", "keydown"]) {
            gradioApp().addEventListener(use, () => (gone = false), true);
        }
    });

    return {find, findAll, isShown, read, value, number, selected, fill, show, ask, coalesced};
})();
