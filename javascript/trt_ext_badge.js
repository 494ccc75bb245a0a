// The badge in the heading of the TensorRT section, in txt2img and img2img.
(() => {
    const {find, findAll, isShown, read, value, number, selected, fill, ask, coalesced} = trtExt;

    function img2imgSize() {
        const scaled = findAll("#img2img_scale_resolution_preview .resolution").pop();
        const [width, height] = isShown(scaled) ? scaled.textContent.split("x").map(Number) : [];
        return width && height ? {width, height} : {};
    }

    function hiresPass(first) {
        const [x, y] = [number("txt2img_hr_resize_x"), number("txt2img_hr_resize_y")];
        const scale = Math.max(x / first.width, y / first.height) || number("txt2img_hr_scale");
        const checkpoint = value("hr_checkpoint");
        return {
            ...first,
            stage: "hires",
            width: Math.floor(x || first.width * scale) || 0,
            height: Math.floor(y || first.height * scale) || 0,
            steps: Math.floor(number("txt2img_hires_steps")) || first.steps,
            cfg_scale: number("txt2img_hr_cfg") || first.cfg_scale, // only forks have it
            prompt: value("hires_prompt") || first.prompt,
            negative: value("hires_neg_prompt") || first.negative,
            checkpoint: checkpoint === "Use same checkpoint" ? "" : checkpoint,
        };
    }

    // The fields of Upcoming in trt_ext/webui/host/upcoming.py.
    function passes(tab) {
        const whole = (name) => Math.max(Math.floor(number(`${tab}_${name}`)), 1);
        const first = {
            stage: tab,
            width: whole("width"),
            height: whole("height"),
            ...(tab === "img2img" && img2imgSize()),
            batch: whole("batch_size"),
            steps: whole("steps"),
            cfg_scale: number(`${tab}_cfg_scale`),
            prompt: value(`${tab}_prompt`),
            negative: value(`${tab}_neg_prompt`),
            styles: selected(`${tab}_styles`),
        };
        const all = tab === "txt2img" && value("txt2img_hr-checkbox") ? [first, hiresPass(first)] : [first];
        const refiner = value(`${tab}_enable-checkbox`) && value(`${tab}_checkpoint`);
        if (!refiner) return all;
        const skipped = all.length > 1 && {"first pass": 1, "second pass": 0}[opts.hires_fix_refiner_pass];
        return all.flatMap((pass, index) => (index === skipped ? [pass] : [pass, {...pass, checkpoint: refiner}]));
    }

    // The values of the controls in a box whose ids start so, by the rest of their ids.
    function controls(box, start) {
        const found = findAll(`#${box} [id^=${start}]`);
        return Object.fromEntries(found.map((control) => [control.id.slice(start.length), read(control)]));
    }

    const update = coalesced(async() => {
        for (const tab of ["txt2img", "img2img"]) {
            const id = `${tab}_trt_ext`;
            if (!isShown(find(`#${id}`))) continue;
            if (!find(`#${id}_badge`)) {
                const place = Object.assign(document.createElement("span"), {id: `${id}_badge`, className: "trt-badge-place"});
                find(`#${id} .label-wrap > span`).after(place);
            }
            const chosen = controls(`${id} .trt-choices`, `${id}_`);
            const shown = controls(`extra_options_${tab}`, "setting_");
            const answer = await ask("badge", {passes: passes(tab), chosen, pasted: selected(`${tab}_override_settings`), shown});
            fill(find(`#${id}_badge`), answer.badge);
        }
    });

    onUiLoaded(() => {
        if (!find(".trt-section")) return; // the extension stays off
        gradioApp().addEventListener("input", ({target}) => target.matches?.("input") && update());
        gradioApp().addEventListener("click", update);
        setInterval(update, 1500); // prompts, pasted values, the settings and the engines change too
        update();
    });
})();
