"""Random histories of appends, steps, rewinds, saves and prompts that share a prefix."""

from hypothesis import strategies as st

from support import assert_close, cold_logits, random_tokens

_ACTIONS = st.sampled_from(["append", "step", "rewind", "reload", "prompt", "prompt"])
HISTORIES = st.lists(st.tuples(_ACTIONS, st.integers(0, 1000)), min_size=10, max_size=16)


def check_history(model, name, actions, path):
    """Apply the actions, checking logits against a cold run of the package `name`.

    A "reload" saves the generator to `path`.
    """
    generator = model.generator(temperature=1, seed=0, ignore_eos=True, logit_bias={507: -100})
    generator.append(random_tokens(50))
    prompts = [generator.tokens]
    for action, number in actions:
        room = 200 - len(generator.tokens)
        if action == "append" and room > 0:
            generator.append(random_tokens(1 + number % min(40, room), number))
        elif action == "step":
            for _ in range(min(number % 25, room)):
                generator.step()
        elif action == "rewind":
            generator.rewind(1 + number % len(generator.tokens))
        elif action == "reload":
            generator.save(path)
            generator = model.restore(path)
        elif action == "prompt":
            earlier, seen = prompts[number % len(prompts)], []
            prompt = earlier[: number % 170] + random_tokens(number % 23 or 1, number)
            result = model.generate(
                prompt,
                max_new_tokens=1 + number % 9,
                logits_processors=[lambda _, x, seen=seen: seen.append(x.copy()) or x],
            )
            assert_close(seen[0], cold_logits(name, prompt))
            prompts.append(prompt + result.token_ids)
            continue
        if number % 3:  # Otherwise the next action meets work that is still pending.
            assert_close(generator.logits(), cold_logits(name, generator.tokens))
