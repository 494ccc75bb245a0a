from trt_ext.store.location import default_store, note_models_folder


def test_the_command_line_follows_the_webuis_models_folder(tmp_path):
    data, elsewhere = tmp_path / "data", tmp_path / "é 模型"
    extension = data / "extensions" / "trt-ext"
    (data / "models").mkdir(parents=True)
    assert default_store(extension) == data / "models" / "Unet-trt"
    for models in (elsewhere, data / "models"):
        note_models_folder(data, models)
        assert default_store(extension) == models / "Unet-trt"


def test_a_note_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "cache").touch()
    note_models_folder(tmp_path, tmp_path / "elsewhere")
