import io
import sys

import jax
import numpy as np
import pytest

from hotspa_jax.cli import main
from hotspa_jax.cli.generate import _show
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.tools.generate import _OigTemplate
from tests import tiny


def greedy(model, prompt, limit):
    """Without a cache: the whole sequence again for each token."""
    tokens, forward = list(prompt), jax.jit(lambda model, tokens: model(tokens))
    while len(tokens) < len(prompt) + limit and (len(tokens) == len(prompt) or tokens[-1] != 255):
        tokens.append(int(forward(model, np.pad(tokens, (0, 96 - len(tokens))))[len(tokens) - 1].argmax()))
    return bytes(token for token in tokens[len(prompt) :] if token < 254).decode(errors="replace")


def generate(capsys, folder, *arguments):
    status = main(["generate", str(folder), *arguments])
    captured = capsys.readouterr()
    return captured.out if status == 0 else (status, captured.err)


def test_a_prompt_is_continued_greedily_or_by_seed(tuned, capsys):
    folder, model = tuned
    arguments = folder, "--prompt", "one", "--max-tokens", "30"
    expected = greedy(model, [254, *b"one"], 30) + "\n"
    assert generate(capsys, *arguments) == expected and len(expected) > 20
    first, again, other = (generate(capsys, *arguments, "--seed", seed) for seed in "112")
    assert first == again != other


def test_a_chat_remembers_its_turns_until_the_context_is_full(tuned, capsys, monkeypatch):
    folder, model = tuned
    monkeypatch.setattr(sys, "stdin", io.StringIO("\nwhy\n" + "x" * 60))
    assert main(["generate", str(folder), "--chat", "--prompt", "hi", "--max-tokens", "4"]) == 0
    shown, warnings = capsys.readouterr()

    def turn(text):
        return [*f"user: {text}".encode(), 255, *b"assistant: "]

    first = greedy(model, [254, *turn("hi")], 4)
    second = greedy(model, [254, *turn("hi"), *first.encode(), 255, *turn("why")], 4)
    assert shown == f"{first}\n{second}\n{greedy(model, [254, *turn('x' * 60)], 4)}\n"
    assert warnings.count("forgetting its oldest turn") == 2


def test_a_typed_chat_outlives_a_question_that_is_too_long(tuned, capsys, monkeypatch):
    def chat(lines, typed):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        for stream in sys.stdin, sys.stdout:
            monkeypatch.setattr(stream, "isatty", lambda: typed)
        status = main(["generate", str(tuned[0]), "--chat", "--max-tokens", "4", "--tokenizer", "bytes"])
        shown, errors = capsys.readouterr()
        return status, shown.replace("> ", ""), errors

    lines, refusal = ["hi", "x" * 99, "why"], "error: the prompt has 118 tokens, but the model's context is 96\n"
    assert chat(lines, typed=True) == (0, chat(lines[::2], typed=True)[1], refusal)
    assert chat(lines, typed=False)[::2] == (2, refusal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --prompt TEXT, or --chat"),
        (["--prompt", "x" * 95], "the prompt has 96 tokens, but the model's context is 96"),
        (["--prompt", "caf\udce9"], "the prompt is not UTF-8, at character 4"),
    ],
)
def test_a_bad_prompt_is_refused(tuned, capsys, arguments, message):
    assert generate(capsys, tuned[0], "--tokenizer", "bytes", *arguments) == (2, f"error: {message}\n")


def test_a_chat_without_a_template_is_written_as_in_oig(tuned, capsys, monkeypatch):
    monkeypatch.setattr(TokenizerFiles, "chat_template", None)
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n"))
    expected = greedy(tuned[1], [254, *b"<human>: hi\n<bot>:"], 8).strip()
    assert generate(capsys, tuned[0], "--chat", "--max-tokens", "8") == expected + "\n" and expected
    pieces = iter([" 1 ", "<", " 2", ".\n<", "hum", "an>: Why", "?"])
    assert list(_OigTemplate.one_turn(pieces)) == ["1", "", " < 2", ".", "", ""] and list(pieces) == ["?"]
    assert "".join(_OigTemplate.one_turn(["a\n<b", "ot>: b"])) == "a"
    assert "".join(_OigTemplate.one_turn(["a <b"])) == "a <b"


def test_a_run_on_token_ids_asks_for_a_tokenizer(capsys):
    status, message = generate(capsys, tiny.FORMAT1 / "run", "--prompt", "x")
    assert status == 2 and "name one with --tokenizer" in message


def test_a_terminal_is_sent_no_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _show(["a\x1b[2J", "\tb\r\n"])
    assert capsys.readouterr().out == "a\ufffd[2J\tb\ufffd\n\n"
