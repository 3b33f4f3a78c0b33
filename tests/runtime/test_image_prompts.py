import base64
import io
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import genloop
from genloop.api.model import runtime_of
from genloop.providers.device import Device
from support import (
    QWEN_MOBIUS,
    assert_close,
    case_images,
    cases,
    check_case,
    fresh_model,
    random_tokens,
    shared_model,
)

NAME = "moe-split-attention"


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (30, 90, 3), np.uint8))


def first_logits(model, prompt, **options):
    seen = []
    result = model.generate(
        prompt,
        max_new_tokens=1,
        logits_processors=[lambda _, x: seen.append(x.copy()) or x],
        **options,
    )
    return seen[0], result.usage


def test_files_pictures_and_content_parts_are_one_prompt(tmp_path):
    picture(0).save(path := tmp_path / "a b.png")
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what?"}]
    model = fresh_model(NAME, prefill_chunk=8, prefix_cache_bytes=0)
    expected, _ = first_logits(shared_model(NAME, rewrite=False), "what?", images=[picture(0)])
    assert_close(first_logits(model, "what?", images=[path])[0], expected)
    assert_close(first_logits(model, [{"role": "user", "content": parts}])[0], expected)
    ids = model.encode("what?", images=[str(path)])
    assert ids[ids.index(505) + 1 : ids.index(509)] == [507] * ids.count(507)


@pytest.mark.parametrize("mode", ["inplace", "swap"])
def test_two_images_after_the_window_has_moved(mode):
    case, model = cases(NAME)["image"], fresh_model(NAME, prefill_chunk=8, cache_mode=mode)
    prompt, images = random_tokens(290) + case["prompt_ids"] * 2, case_images(case) * 2
    expected, _ = first_logits(
        shared_model(NAME, rewrite=False, prefill_chunk=2048), prompt, images=images
    )
    assert_close(first_logits(model, prompt, images=images)[0], expected)
    assert {group.retention for group in runtime_of(model).plan.groups} == {"window", "full"}


def test_two_images_that_would_be_seen_as_one_are_refused():
    case, model = cases(NAME)["image"], shared_model(NAME)
    run, image = [507] * case["prompt_ids"].count(507), case_images(case)
    with pytest.raises(genloop.ArgumentError, match="side by side"):
        model.generate([2, *run, *run, 200], images=image * 2)
    generator = model.generator(images=image * 2)
    generator.append([2, *run, 200, *run])
    generator.rewind(1 + len(run))
    with pytest.raises(genloop.ArgumentError, match="side by side"):
        generator.append(run)


def test_a_score_of_messages_sees_their_images():
    model, messages = (
        shared_model(NAME),
        [{"role": "user", "content": [{"type": "image", "image": picture(0)}]}],
    )
    score = model.score(messages)
    logits, _ = first_logits(model, score.token_ids[:-1], images=[picture(0)])
    assert_close(score.logprobs[-1], logits[score.token_ids[-1]] - np.logaddexp.reduce(logits))


def test_reuse_matches_an_image_by_its_content():
    model = fresh_model(NAME)
    (first, cold), (other, changed), (again, same) = (
        first_logits(model, "what?", images=[picture(seed)]) for seed in (0, 1, 0)
    )
    assert changed.cached_tokens < 6
    assert same.cached_tokens == cold.prompt_tokens
    assert_close(again, first)
    assert np.abs(other - first).max() > 0.01


def test_a_rewind_into_an_image_equals_a_cold_run():
    case = cases(NAME)["image"]
    logits = []
    for options in ({"prefill_chunk": 4}, {"rewrite": False, "prefix_cache_bytes": 0}):
        generator = fresh_model(NAME, **options).generator(images=case_images(case))
        generator.append(case["prompt_ids"])
        generator.rewind(9)
        logits.append(generator.logits())
    assert_close(*logits)


@pytest.mark.parametrize("has_room", [True, False])
def test_mixed_traffic_loads_the_image_graph_once(has_room, monkeypatch):
    model, loaded = fresh_model(NAME), []
    decoder, make_session = runtime_of(model).decoder, Device.create_session
    monkeypatch.setattr(
        Device, "create_session", lambda *a: loaded.append(a[1].name) or make_session(*a)
    )
    if not has_room:
        decoder.device = replace(decoder.device, free_bytes=lambda: 1000)
    with nullcontext() if has_room else pytest.warns(genloop.GenloopWarning, match="no room"):
        for _ in range(2):
            check_case(model, cases(NAME)["image"])
            for _ in range(5):
                check_case(model, cases(NAME)["short"])
    assert [name.split("/")[0] for name in loaded] == ["vision_encoder", "decoder"]
    assert decoder.runner().program is decoder.plan.programs["decoder" if has_room else "images"]


def test_a_chat_keeps_and_saves_its_images(tmp_path):
    picture(0).save(path := tmp_path / "a.png")
    chat = fresh_model(NAME).chat()
    chat.send("what?", images=[path], max_new_tokens=3)
    path.unlink()
    chat.save(tmp_path / "chat")
    restored = fresh_model(NAME).restore_chat(tmp_path / "chat").send("and?", max_new_tokens=8)
    assert restored.token_ids == chat.send("and?", max_new_tokens=8).token_ids
    assert restored.usage.cached_tokens > 20


def test_images_that_cannot_be_used_are_refused():
    with pytest.raises(genloop.ArgumentError, match="text-only package"):
        shared_model("moe-gqa").generate("what?", images=[picture(0)])
    with pytest.raises(genloop.ArgumentError, match="only with Gemma-4"):
        shared_model(QWEN_MOBIUS).generate("what?", images=[picture(0)])
    with pytest.raises(genloop.ArgumentError, match="damaged"):
        shared_model(NAME).generate("what?", images=[io.BytesIO(b"not a picture").getvalue()])
    with pytest.raises(genloop.ArgumentError, match="no images were given"):
        shared_model(NAME).generate(cases(NAME)["image"]["prompt_ids"])
    with pytest.raises(genloop.ArgumentError, match="0 image placeholders for 1 images"):
        shared_model(NAME).generate([200], images=[picture(0)])


def test_an_image_returns_with_its_placeholder_after_a_rewind(tmp_path):
    model, ids = shared_model(NAME), [2, 200, 507, 201]
    generator = model.generator(images=[picture(0)])
    with pytest.raises(genloop.ArgumentError, match="Append that first"):
        generator.save(tmp_path / "early")
    generator.append(ids)
    tokens, logits = generator.tokens, generator.logits()
    generator.save(tmp_path / "state")
    for each in (generator, model.restore(tmp_path / "state")):
        each.rewind(5)  # Into the image.
        each.rewind(0)
        each.append(ids[:2])
        each.append(ids[2:])
        assert each.tokens == tokens
        assert_close(each.logits(), logits)


@pytest.mark.parametrize("name", [NAME, "edge-split-attention"])
def test_a_sampled_placeholder_is_only_a_token(name):
    results = shared_model(name).generate_batch(
        [[2, 200], [2]], max_new_tokens=3, logit_bias={507: 100}
    )
    assert [result.token_ids for result in results] == [[507] * 3] * 2


def test_a_draft_model_leaves_an_answer_about_an_image_unchanged():
    model, options = shared_model(NAME), {"images": [picture(0)], "max_new_tokens": 12}
    drafted = model.generate("what?", speculate=shared_model("edge-split-attention"), **options)
    assert drafted.token_ids == model.generate("what?", **options).token_ids


def test_too_many_images_are_refused():
    with pytest.raises(genloop.ArgumentError, match="65 images; the limit is 64"):
        shared_model(NAME).generate("what?", images=[picture(0)] * 65)


def test_images_fill_bare_parts_as_in_transformers():
    def messages(**image):
        parts = [{"type": "text", "text": "what?"}, {"type": "image", **image}]
        return [{"role": "user", "content": parts}]

    model = shared_model(NAME)
    expected = model.encode(messages(image=picture(0)))
    assert model.encode(messages(), images=[picture(0)]) == expected
    with pytest.raises(genloop.ArgumentError, match=r"content\[1\] has no image"):
        model.encode(messages())
