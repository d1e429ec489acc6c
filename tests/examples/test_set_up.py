"""What the examples share: refusing bad requests early, the embeddings file, the timer and the video file."""

import argparse
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file


@pytest.mark.parametrize(
    ("script", "arguments", "message"),
    [
        ("generate.py", ["--size", "100x64"], "multiples of 32"),
        ("generate.py", ["--frames", 107], "5 to 15 seconds"),
        ("generate.py", ["--frames", 346], "5 to 15 seconds"),
        ("generate.py", ["--steps", 1], "at least 2"),
        ("generate.py", ["--output", "absent/video.mp4"], "a folder that exists"),
        ("generate.py", ["--output", "video.gif"], "must end in .mp4"),
        ("generate.py", ["--model", "./absent"], "no such file or folder"),
        ("keyframes.py", [], "give --first, --last or both"),
        ("keyframes.py", ["--first", "absent.png"], "No such file"),
        ("small_card.py", ["--transformer", "models/absent.safetensors"], "no such file or folder"),
        ("small_card.py", ["--lora", "absent.safetensors:0.5"], "no such file"),
        ("small_card.py", ["--lora", f"{__file__}:nan"], "is not a number"),
        ("several_gpus.py", [], "start it with torchrun"),
    ],
)
def test_a_bad_request_stops_before_anything_is_loaded(run, tmp_path, capsys, script, arguments, message):
    with pytest.raises(SystemExit):
        run(script, "--model", tmp_path, *arguments)  # an empty folder
    assert message in capsys.readouterr().err


def test_a_component_that_does_not_load_is_an_error(shared, folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "vae/config.json").write_text("{")
    with pytest.raises(SystemExit, match="could not load vae from"):
        shared.common.load_pipeline(str(model), ["decode"])


def test_the_processor_loads_from_a_folder_that_has_the_video_half_too(shared, folder, tmp_path):
    processor = shutil.copytree(folder / "processor", tmp_path / "processor")
    images = json.loads((processor / "preprocessor_config.json").read_text())
    images |= {"image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor"}
    video = {"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 16}

    def check():
        loaded = shared.prompts.StillsProcessor.from_pretrained(tmp_path, subfolder="processor")
        assert loaded.image_processor.patch_size == 16
        assert loaded.create_mm_token_type_ids([[1, 3, 3, 2, 70]]) == [[0, 1, 1, 0, 0]]

    (processor / "preprocessor_config.json").write_text(json.dumps(images))
    (processor / "video_preprocessor_config.json").write_text(json.dumps(video))
    (processor / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    check()
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):  # transformers 5 writes one file
        (processor / name).unlink()
    both = {"image_processor": images, "video_processor": video, "processor_class": "Qwen3VLProcessor"}
    (processor / "processor_config.json").write_text(json.dumps(both))
    check()


def request(path, **changes):
    return argparse.Namespace(
        **{"embeddings": path, "prompt": None, "tiny": False, "width": 64, "height": 32} | changes
    )


def test_saved_embeddings_serve_only_their_own_request(shared, folder, tmp_path):
    embeddings, path = shared.prompts.embeddings, tmp_path / "fox.safetensors"
    first, last = shared.tiny.keyframes()
    made = embeddings(request(path, model=str(folder), prompt="a fox"), image=first)
    assert set(made["text_token_tags"].tolist()) == {0, 1}  # the keyframe's rows, and the text's
    before = path.read_bytes()
    for prompt in (None, "a fox"):
        torch.testing.assert_close(embeddings(request(path, prompt=prompt), image=first), made, rtol=0, atol=0)
    for changes, keyframes, message in [
        ({"prompt": "a hen"}, {"image": first}, "another prompt, 'a fox'"),
        ({}, {"image": last}, "other keyframes"),
        ({}, {"last_image": first}, "other keyframes"),
        ({}, {}, "other keyframes"),
        ({"width": 96}, {"image": first}, "another size"),
        ({"tiny": True}, {"image": first}, "a real model"),
    ]:
        with pytest.raises(SystemExit, match=message):
            embeddings(request(path, **changes), **keyframes)
    assert path.read_bytes() == before


def test_version_one_of_the_file_opens_and_others_are_refused(shared, tmp_path):
    path = tmp_path / "prompt.safetensors"
    tensors = {"prompt_embeds": torch.randn(1, 3, 8), "text_token_tags": torch.ones(3, dtype=torch.long)}
    about = {"format": "convrot_compile.prompt_embeddings", "version": "1"}
    about |= {"prompt": "fox", "keyframes": "", "tiny": "False"}
    save_file(tensors, path, about)
    torch.testing.assert_close(shared.prompts.embeddings(request(path)), tensors, check_device=False)
    for write, message in [
        (lambda: save_file(tensors, path, about | {"version": "2"}), "has version 2"),
        (lambda: save_file(tensors, path), "does not hold prompt embeddings"),
        (lambda: save_file({"prompt_embeds": tensors["prompt_embeds"]}, path, about), "cannot read"),
        (lambda: path.write_text("a fox"), "cannot read"),
    ]:
        write()
        with pytest.raises(SystemExit, match=message):
            shared.prompts.embeddings(request(path))


def test_the_time_per_step_leaves_compilation_out(shared):
    assert shared.common.time_per_step([60, 40, 2, 9, 3]).startswith("3 s per step (median of 3;")
    assert "compilation included" in shared.common.time_per_step([60, 40])


def test_the_file_has_the_frames_and_the_channels_it_was_given(shared, read_video, tmp_path):
    frames = torch.zeros(24, 3, 32, 64)
    frames[:, 0, :, :32] = torch.linspace(0, 1, 24)[:, None, None]  # the left half turns red
    audio = torch.stack([torch.arange(32000).mul(0.1).sin() / 2, torch.zeros(32000)])
    shared.common.write_video(frames, audio, 32000, tmp_path / "video.mp4")
    read_frames, read_audio, _ = read_video(tmp_path / "video.mp4")
    assert (read_frames - frames).abs().mean() < 0.02
    assert read_audio.std(dim=1).tolist() == pytest.approx(audio.std(dim=1).tolist(), abs=0.02)

    audio[0, 5] = torch.nan
    with pytest.raises(SystemExit, match="NaN"):
        shared.common.write_video(frames, audio, 32000, tmp_path / "broken.mp4")
    assert not (tmp_path / "broken.mp4").exists()
