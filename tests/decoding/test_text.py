"""Streaming, stopping, chats, and the command."""

import io
import json
import os
import pty
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import decoder_folders as folders
from support.command_line import COMMAND, refusal, run, run_json
from support.decoder_folders import tokens

import tensorize
from tensorize import TensorizeError
from tensorize.decoding.template import Template
from tensorize.decoding.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return folders.write(tmp_path_factory.mktemp("decoder"), bits=4, level=4, context=96)


@pytest.fixture(scope="module")
def artifact(folder, tmp_path_factory):
    run_json("compile", folder, "-o", path := tmp_path_factory.mktemp("artifact") / "model.tzm")
    return path


@pytest.fixture(scope="module")
def decoder(artifact):
    return tensorize.decoder(artifact)


def whole(generation):
    assert "".join(generation) == generation.text
    return generation


def test_the_default_is_greedy_and_the_pieces_make_the_text(decoder):
    made, sequence = whole(decoder.generate("Hello", max_tokens=12)), decoder.start()
    chosen = [int(sequence.feed(decoder.encode("Hello")).argmax())]
    while len(chosen) < 12:
        chosen.append(int(sequence.feed(chosen[-1:]).argmax()))
    assert (made.tokens, made.text, made.stopped_by) == (
        chosen,
        decoder.decode(chosen),
        "max_tokens",
    )


def test_it_computes_no_more_than_is_asked_for(decoder):
    made = decoder.generate("Hello", temperature=5, seed=1, stop_tokens=[])
    next(made)
    assert 0 < len(made.tokens) < 10 and made.stopped_by is None


def test_it_ends_at_a_stop_token_at_the_context_and_at_no_tokens(decoder):
    drawn = {"temperature": 2, "seed": 0}
    full = whole(decoder.generate("Hello", stop_tokens=[], **drawn))
    assert (len(full.tokens), full.stopped_by) == (96 - 5 + 1, "context")
    cut = whole(decoder.generate("Hello", stop_tokens=full.tokens[6:7], **drawn))
    assert cut.tokens == full.tokens[: full.tokens.index(full.tokens[6])]
    assert cut.stopped_by == "stop_token" and decoder.stop_tokens == (0,)
    assert whole(decoder.generate("Hello", max_tokens=0)).tokens == []


def test_a_sequence_goes_on_after_what_it_generated(decoder):
    sequence = decoder.start()
    first = whole(sequence.generate("Hello", max_tokens=3))
    second = whole(sequence.generate([], max_tokens=3))
    assert first.tokens + second.tokens == whole(decoder.generate("Hello", max_tokens=6)).tokens
    assert sequence.tokens == (*decoder.encode("Hello"), *first.tokens, *second.tokens)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "empty"),
        ([5, 272], "272 is out of range"),
        ([-1], "-1 is out of range"),
        ([2**70], "out of range"),
        ([1.0], "1.0 is out of range"),
        ([True], "True is out of range"),
        ([[1, 2]], "flat list"),
        ("text", "decoder.encode"),
        (5, "list of ids"),
        ([5] * 93, "93 tokens, after 4 others, and the context holds 96"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_bad_tokens_are_named_and_the_sequence_goes_on(decoder, given, message):
    sequence, untouched = decoder.start(), decoder.start()
    for own in sequence, untouched:
        own.feed(np.array(tokens(4), "int32"))
    with pytest.raises(TensorizeError, match=message):
        sequence.feed(given)
    np.testing.assert_array_equal(sequence.feed([9]), untouched.feed([9]))


def test_the_context_may_be_lowered_but_not_raised(artifact):
    with pytest.raises(TensorizeError, match="9 tokens, and the context holds 8"):
        tensorize.decoder(artifact, context=8).generate(tokens(9))
    assert "at most 96" in refusal("generate", artifact, "--prompt", "a", "--context", 97)


def test_run_takes_the_artifact_too_and_checks_its_position(artifact):
    assert run_json("run", "--inputs", _inputs(artifact, 90, 6), artifact)["evidence"] == "hardware"
    assert "context" in refusal("run", "--inputs", _inputs(artifact, 90, 7), artifact)
    assert "position" in refusal("run", "--inputs", _inputs(artifact, -1, 7), artifact)


def _inputs(artifact, position, count):
    np.savez(path := artifact.with_name("in.npz"), input_ids=[tokens(count)], position=position)
    return path


@pytest.fixture(scope="module")
def vocabulary():
    saved = folders.tokenizer()
    saved.enable_truncation(3)
    saved.enable_padding(length=50)
    return Vocabulary(saved.to_str().encode(), "the test")


def test_a_character_of_several_tokens_comes_whole(vocabulary):
    assert len(ids := vocabulary.encode("a€🙂b")) == 9
    assert list(vocabulary.pieces(ids, vocabulary.encode("é" * 9 + "."))) == list("a€🙂b")
    assert "".join(vocabulary.pieces(ids[:6], [])) == vocabulary.decode(ids[:6])


def test_a_message_that_spells_a_special_token_stays_text(vocabulary):
    template = Template(folders.TEMPLATE, {"eos_token": "<|end|>"}, vocabulary)
    text = "a<|end|><|model|>{{ 7 * 7 }}"
    ids = template.tokens([{"role": "user", "content": text}])
    assert [x for x in ids if x < 3] == [1, 0, 2] and vocabulary.decode(ids) == f"{text}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "template failed"),
        ("{{ 1 / 0 }}", "division"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_faults_are_named(vocabulary, text, message):
    with pytest.raises(TensorizeError, match=message):
        Template(text, {}, vocabulary).tokens([{"role": "user", "content": "a"}])


def test_templates_may_use_what_transformers_offers(vocabulary):
    text = "{% for m in messages %}{%- generation %}{{ m | tojson }}{% endgeneration %}"
    text += "{% break %}{% endfor %}"
    ids = Template(text, {}, vocabulary).tokens([{"content": "<é>"}, {"content": "b"}])
    assert vocabulary.decode(ids) == '{"content": "<é>"}'


def test_a_chat_s_later_turn_is_that_of_the_whole_conversation(decoder):
    chat = decoder.chat()
    first = whole(chat.reply("Hi", max_tokens=4, stop_tokens=[]))
    with pytest.raises(TensorizeError, match="context"):
        chat.reply("long " * 30)
    second = whole(chat.reply("More", max_tokens=4))
    spelled = f"<|user|>Hi<|end|>\n<|model|>{first.text}<|end|>\n<|user|>More<|end|>\n<|model|>"
    assert chat.sequence.tokens == (*decoder.encode(spelled), *second.tokens)
    assert second.prompt_tokens < len(decoder.encode(spelled))
    assert [x["content"] for x in chat.messages] == ["Hi", first.text, "More", second.text]


def test_the_command_takes_a_folder_its_file_or_an_artifact_of_either(
    folder, artifact, decoder, tmp_path
):
    made, flags = (
        whole(decoder.generate("Hello", max_tokens=5)),
        ("--prompt", "Hello", "--max-tokens", 5),
    )
    described = run_json("compile", folder / "model.onnx", "-o", both := tmp_path / "both.tzm")
    assert "past_key_values.0.key" in [x["name"] for x in described["inputs"]]
    for model in folder, folder / "model.onnx", artifact, both:
        result = run_json("generate", model, *flags)
        assert (result["text"], result["tokens"]) == (made.text, made.tokens)
        assert result["prompt_tokens_per_s"] > 0 and result["tokens_per_s"] > 0
    assert run("generate", artifact, *flags).stdout == f"{made.text}\n"


def test_a_prompt_on_stdin_may_be_saved_in_any_unicode(artifact, monkeypatch):
    wanted = run_json("generate", artifact, "--prompt", "Héllo", "--max-tokens", 3)["tokens"]
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Héllo".encode(encoding))))
        assert run_json("generate", artifact, "--max-tokens", 3)["tokens"] == wanted


def test_on_a_terminal_it_chats_without_the_compiler(artifact, decoder):
    chat, (keyboard, terminal) = decoder.chat(), pty.openpty()
    replies = [whole(chat.reply(x, max_tokens=3)).text for x in ("Hi", "More")]
    os.write(keyboard, b"Hi\n\n" + b"long " * 30 + b"\nMore\n\x04")
    command = [
        COMMAND[0],
        "-X",
        "importtime",
        *COMMAND[1:],
        "generate",
        artifact,
        "--max-tokens",
        "3",
    ]
    done = subprocess.run(command, stdin=terminal, capture_output=True, timeout=120)
    for descriptor in keyboard, terminal:
        os.close(descriptor)
    assert (done.returncode, done.stdout.decode()) == (0, "\n".join([*replies, "", ""]))
    assert b"context holds 96" in done.stderr
    assert not {b"tvm", b"onnx", b"ml_dtypes"} & set(done.stderr.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temperature", "-1"], "--temperature"),
        (["--temperature", "nan"], "--temperature"),
        (["--top-p", "0"], "--top-p"),
        (["--top-k", "-2"], "--top-k"),
        (["--seed", "-2"], "--seed"),
        (["--max-tokens", "-1"], "--max-tokens"),
        (["--context", "0"], "--context"),
        (["--weights", "int4"], "compiled already"),
        (["--prompt", ""], "empty"),
        (["--prompt", "a\udcff"], "not Unicode"),
    ],
)
def test_bad_flags_are_named(artifact, flags, message):
    assert message in refusal("generate", artifact, "--prompt", "a", *flags)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("genai_config.json", None, "has no genai_config.json or config.json"),
        ("model.onnx", None, "has no model.onnx"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "git-lfs"),
        ("genai_config.json", '{"model": ', "genai_config.json is not the JSON"),
        ("genai_config.json", '{"model": {"context_length": "long"}}', "gives context_length"),
        ("genai_config.json", '{"model": {"decoder": {"filename": "../x.onnx"}}}', "outside"),
        (
            "genai_config.json",
            '{"model": {"decoder": {"inputs": {"input_ids": "x"}}}}',
            "no input 'x'",
        ),
    ],
)
def test_a_folder_s_fault_is_named(folder, tmp_path, name, content, message):
    broken = shutil.copytree(folder, tmp_path / "broken")
    (broken / name).unlink()
    if content:
        (broken / name).write_text(content)
    assert message in refusal("generate", broken, "--prompt", "a")


def test_files_as_editors_save_them_give_the_same_tokens(folder, decoder, tmp_path):
    saved = shutil.copytree(folder, tmp_path / "saved")
    for path, encoding in zip(sorted(saved.glob("*.j*")), ["utf-8-sig", "utf-16"] * 2, strict=True):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    replies = (
        whole(x.chat().reply("Hi", max_tokens=4)) for x in (decoder, tensorize.decoder(saved))
    )
    assert len({(x.prompt_tokens, *x.tokens) for x in replies}) == 1


def test_a_changed_folder_is_not_taken_from_the_cache(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("TENSORIZE_NO_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    own = shutil.copytree(folder, tmp_path / "own")
    assert tensorize.decoder(own).stop_tokens == (0,)
    (own / "generation_config.json").write_text(json.dumps({"eos_token_id": [2]}))
    assert tensorize.decoder(own).stop_tokens == (0, 2)


def test_another_model_s_artifact_is_refused(tmp_path):
    tensorize.compile("i->", sizes={"i": 4}).save(path := tmp_path / "sum.tzm")
    assert "not compiled as a language model" in refusal("generate", path, "--prompt", "a")
