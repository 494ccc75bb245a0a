"""What INT8 must do in every host."""


def follows_loras_and_checkpoints(host, lora, choose_other_checkpoint, **request):
    def picture(prompt, unet="Automatic"):
        return host.generate(unet, prompt=f"a cat {prompt}", **request)

    def in_int8(prompt):
        for _ in range(2):  # these weights may need engines that are not there yet
            host.finish_background()
            if "+ INT8" in (result := picture(prompt)).route:
                return result
        raise AssertionError(result.route)

    host.set(trt_ext_precision="INT8")
    picture("")
    none, first, none_again, first_again = map(in_int8, ("", lora, "", lora))
    assert none.distance(none_again) == first.distance(first_again) == 0
    assert 0 < first.distance(picture(lora, "None")) < first.distance(none) / 4
    choose_other_checkpoint()
    other = in_int8("")
    assert 0 < other.distance(picture("", "None")) < other.distance(none) / 10
