// The TensorRT tab: sends its controls' values, and shows the state that comes back.
(() => {
    const {find, findAll, isShown, value, number, selected, show, ask, coalesced} = trtExt;
    const RANGES = ["batch", "width", "height", "tokens"];
    const ENDS = ["minimum", "preferred", "maximum"];
    const STORAGE = "trt_ext_form";
    const builders = () => findAll("#trt_ext_builder input");

    // The fields of Form in trt_ext/webui/tab/form.py that outlast a reload.
    let moved = {};
    function lasting() {
        const sliders = RANGES.map((name) => [name, ENDS.map((end) => number(`trt_ext_${name}_${end}`))]);
        return {
            sliders: value("trt_ext_custom") ? Object.fromEntries(sliders) : null,
            moved,
            builder: value("trt_ext_builder"),
            arguments: value("trt_ext_arguments"),
        };
    }

    function form() {
        const seed = Number.parseInt(value("trt_ext_seed").trim() || value("txt2img_seed"));
        const scene = {
            prompt: value("trt_ext_prompt") || value("txt2img_prompt"),
            negative_prompt: value("txt2img_neg_prompt"),
            styles: selected("txt2img_styles"),
            seed: Number.isSafeInteger(seed) ? seed : -1,
            sampler_name: value("txt2img_sampling"),
            scheduler: value("txt2img_scheduler"),
        };
        for (const name of ["width", "height", "steps", "cfg_scale"]) scene[name] = number(`txt2img_${name}`);
        return {...lasting(), selection: selected("trt_ext_selection"), scene};
    }

    let writing = false;
    function write(selector, text) {
        const input = find(selector);
        if (!input || input.value === String(text)) return;
        input.value = text;
        writing = true;
        input.dispatchEvent(new Event("input", {bubbles: true}));
        writing = false;
    }

    function setSliders(profile) {
        for (const name of RANGES) {
            ENDS.forEach((end, index) => write(`#trt_ext_${name}_${end} input[type=number]`, profile[name][index]));
        }
    }

    function useSliders(profile) {
        if (!value("trt_ext_custom")) find("#trt_ext_custom input").click();
        if (profile) setSliders(profile);
    }

    let saved;
    function save() {
        const text = JSON.stringify(lasting());
        if (saved && text !== saved) localSet(STORAGE, text); // not over what another page has saved
        saved = text;
    }

    function restore() {
        const before = JSON.parse(localGet(STORAGE, null));
        if (!before) return;
        if (before.sliders) useSliders(before.sliders);
        moved = before.moved;
        builders().find((radio) => radio.value === before.builder)?.click();
        write("#trt_ext_arguments textarea", before.arguments);
    }

    const listEngines = coalesced(async() => show(await ask("engines")));
    const showResult = coalesced(async() => show(await ask("result")));
    const reveal = (name) => find(`[data-trt=${name}]`).scrollIntoView({block: "center"});

    let last = {};
    let refused = null; // the last press, for as long as the server would refuse it
    let isAwaited = false; // the job was started on this page
    const poll = coalesced(async() => {
        if (!isShown(find("#trt_ext_convert"))) return;
        save();
        const asked = refused;
        const {reply, ...status} = await ask("status", {form: form(), refused});
        show(status);
        if (refused === asked) { // or else a newer press has its answer there
            show({reply});
            if (!reply) refused = null;
        }
        find("#trt_ext_cancel").disabled = status.state !== "running";
        if (status.preset && !value("trt_ext_custom")) setSliders(status.preset);
        if (status.store_stamp !== last.store_stamp) listEngines();
        if (status.job_stamp !== last.job_stamp) {
            showResult();
            const isNews = status.state === "failed" || (status.state === "running" && isAwaited !== "remove");
            if (isAwaited && (isNews || isAwaited === "show_command")) reveal("job");
            if (status.state !== "running") isAwaited = false;
        }
        last = status;
    });

    async function press(action, key = "") {
        if (action === "cancel") {
            await ask("cancel");
        } else {
            isAwaited = action;
            const {reply} = await ask("press", {form: form(), action, key});
            show({reply});
            refused = reply ? {action, key} : null;
            if (reply) reveal("reply");
        }
        poll();
    }

    function copy(text) { // the clipboard's own interface is only for localhost and https
        getSelection().selectAllChildren(text);
        document.execCommand("copy");
    }

    function onClick({target, detail}) {
        if (target.matches?.(".trt-pictures img")) target.closest("figure").classList.toggle("trt-large");
        const button = target.closest?.("button.trt-action, .trt-button");
        // The page changes after a click, so the second of a double click may hit another button.
        if (!button || detail > 1) return;
        const {profile, action, key} = button.dataset;
        if (profile) useSliders(JSON.parse(profile));
        else if ("python" in button.dataset) builders()[0].click();
        else if ("copy" in button.dataset) copy(button.nextElementSibling);
        else press(action ?? button.id.replace("trt_ext_", ""), key).catch(console.debug);
        poll();
    }

    function onInput({target}) {
        if (writing || !target.closest?.("#trt_ext_profile")) return;
        if (target.matches("[type=range], [type=number]")) {
            const [name, end] = target.closest("[id^=trt_ext_]").id.split("_").slice(-2);
            moved = {...moved, [name]: end};
            useSliders();
        }
        poll();
    }

    // Converting can change SD Unet, and "Apply settings" saves whatever its control shows.
    let switchedAt = 0;
    const followSdUnet = coalesced(async() => {
        if (!["#trt_ext_convert", "#settings_submit"].map(find).some(isShown)) return;
        const now = (await ask("switch")).switched_at;
        if (now > switchedAt) findAll(".trt-follow-sd-unet").forEach((button) => button.click());
        switchedAt = now;
    });

    onUiLoaded(() => {
        if (!find("#trt_ext_convert")) return; // the extension stays off, or its tab is hidden
        restore();
        gradioApp().addEventListener("input", onInput);
        gradioApp().addEventListener("click", onClick);
        gradioApp().addEventListener("trt-gone", () => (last = {}));
        addEventListener("pagehide", save);
        setInterval(poll, 400);
        setInterval(followSdUnet, 700);
        poll();
    });
})();
