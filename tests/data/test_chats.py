import numpy as np
import pytest

from hotspa_jax.data import chats, encode, store
from hotspa_jax.data.chats import ChatTemplate
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import InputError

SPECIALS = ["<s>", "</s>", "<go>", "<eot>"]
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
PIECES = [*SPECIALS, "Ġ", "Ċ", *map(chr, range(33, 127)), "Ġy"]
SPEC = {
    "version": "1.0",
    "added_tokens": [{"id": id_, "content": name, **FLAGS} for id_, name in enumerate(SPECIALS)],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
    "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
    "model": {"type": "BPE", "vocab": {piece: id_ for id_, piece in enumerate(PIECES)}, "merges": [["Ġ", "y"]]},
}
PROMPT = "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}<eot>\n{% endfor %}" + PROMPT


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


CHAT = {"messages": turns("Q", "yes", "R", "no")}


@pytest.fixture
def folder(write):
    def folder(template=CHATML):
        write("model/tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template})
        return write("model/tokenizer.json", SPEC).parent

    return folder


def spelled(ids):
    return "".join(PIECES[id_] for id_ in ids).replace("Ġ", " ").replace("Ċ", "\n")


def bracketed(corpus):
    """Each document's text, with its targets in brackets."""
    numbers, texts = range(len(corpus.lengths)), []
    for ids, mask, targets in zip(corpus.read(numbers), corpus.trained(numbers), corpus.targets, strict=True):
        mask = np.arange(len(ids)) > 0 if mask is None else mask & (np.arange(len(ids)) > 0)
        assert mask.sum() == targets
        pieces = (f"[{spelled([id_])}]" if on else spelled([id_]) for id_, on in zip(ids, mask, strict=True))
        texts.append("".join(pieces).replace("][", ""))
    return texts


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            CHATML,
            "<go>user\nQ<eot>\n<go>assistant\n[yes<eot>]\n<go>user\nR<eot>\n<go>assistant\n[no<eot>]\n",
            id="chatml",
        ),
        pytest.param(
            "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}({{ m.content }})"
            "{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}",
            "<s>(Q)[ yes </s>]<s>(R)[ no </s>]",
            id="no generation prompt",
        ),
        pytest.param(
            "{% for m in messages %}{{ m.role[0] }}:{% if loop.last and m.role != 'user' %}(think){% endif %}"
            "{{ m.content }}<eot>{% endfor %}{{ 'a:' if add_generation_prompt else eos_token }}",
            "u:Q<eot>a:[yes<eot>]u:R<eot>a:[(think)no<eot>]</s>",
            id="the last turn differs",
        ),
        pytest.param(
            "{% for m in messages %}{% if m.role == 'user' %}({{ 'Be kind. ' if loop.revindex < 3 }}{{ m.content }})"
            "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            "(Q)[yes</s>](Be kind. R)[no</s>]",
            id="the system prompt moves",
        ),
        pytest.param(
            "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}\n{% endfor %}{{ 'a: ' if add_generation_prompt }}",
            "u: Q\na:[ yes\n]u: R\na: [no\n]",
            id="no special token, and a token across the edge",
        ),
        pytest.param(
            "{% for m in messages %}\n  {% if m.role == 'user' %}{{ m.content | tojson }}{% continue %}{% endif %}\n"
            "{% generation %}>{{ m.content }}<eot>.{% endgeneration %}{% endfor %}",
            '"Q"[>yes<eot>.]"R"[>no<eot>.]',
            id="the template's own marks",
        ),
    ],
)
def test_each_answer_is_trained_through_its_end_of_turn(folder, corpus_of, template, expected):
    assert bracketed(corpus_of(documents=[CHAT], tokenizer=folder(template))) == [expected]


def test_the_forms_of_a_chat(folder, corpus_of):
    template = "{{ tools[0] if tools }}{% for m in messages %}:{{ m.content }}{{ m.tool_calls }}<eot>{% endfor %}"
    question, answer, again, last = CHAT["messages"]
    records = {
        ":Q<eot>:yes<eot>:R<eot>:[no<eot>]": [
            {"prompt": [question, answer, again], "completion": [last]},
            {"prompt": [question, answer, again], "completion": "no"},
            {"messages": [question, answer | {"weight": 0}, again, last]},
        ],
        ":Q<eot>:[yes<eot>]:R<eot>": [
            {"text": [question, answer, again]},
            {"text": None, "prompt": "Q", "messages": [question, answer | {"tool_calls": None}, again]},
            {"messages": [question, answer | {"content": [{"type": "text", "text": "yes"}]}, again]},
        ],
        "f:Q<eot>:[f()<eot>]": [
            {"messages": [question, {"role": "assistant", "content": None, "tool_calls": "f()"}], "tools": '["f"]'}
        ],
        "<s>Q:[no</s>]": [{"prompt": "Q:", "completion": "no"}, {"prompt": "<s>Q:", "completion": "no</s>"}],
        "<s>Q:[ yes</s>]": [{"prompt": "Q: ", "completion": "yes"}],
    }
    documents = [record for same in records.values() for record in same]
    expected = [text for text, same in records.items() for _ in same]
    name = folder(template + "{{ ':' if add_generation_prompt }}")
    assert bracketed(corpus_of(documents=documents, tokenizer=name)) == expected


def test_masks_line_up_among_texts_across_blocks_and_shards(folder, write, corpus_of, monkeypatch):
    pair = {"prompt": "abc", "completion": "de"}
    records = [{"text": "x" * 150}, pair, {"input_ids": [0, 1]}, {"text": "x" * 70}, pair, {"text": "x" * 30}]
    expected = bracketed(whole := corpus_of(documents=records, tokenizer=folder()))
    assert expected[1] == expected[4] == "<s>abc[de</s>]"
    monkeypatch.setattr(store, "_SHARD", 64)
    monkeypatch.setattr(store, "_CHUNK", 8)
    monkeypatch.setattr(encode, "_BLOCK_SIZE", 6)
    corpus = corpus_of(write("a.jsonl", records), tokenizer=folder())
    assert (bracketed(corpus), corpus.digest) == (expected, whole.digest)


def test_the_digest_tells_where_the_answer_starts(corpus_of):
    records = [{"prompt": "a", "completion": "bc"}, {"prompt": "ab", "completion": "c"}, {"text": "abc"}]
    assert len({corpus_of(documents=[record]).digest for record in records}) == 3


@pytest.mark.parametrize("overlong", ["split", "truncate"])
def test_a_chat_is_never_split_and_one_cut_before_its_answer_is_counted(folder, write, corpus_of, overlong):
    path = write("a.jsonl", [{"prompt": prompt, "completion": "ABCD"} for prompt in ("abc", "abcde", "a" * 20)])
    corpus = corpus_of(path, tokenizer=folder(), max_len=6, overlong=overlong)
    assert bracketed(corpus) == ["<s>abc[AB]", "<s>abcde", "<s>aaaaa"]
    assert corpus.summary == (
        "3 documents, 18 tokens; 3 trained on answers only, leaving 2 targets in all; "
        "3 longer than 6 truncated, losing 28 tokens; 2 truncated before the answer, with no target"
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": turns("Q")}, r"the chat has no answer .* its roles are \['user'\]"),
        ({"messages": turns("Q", " ")}, "the chat has no answer"),
        ({"messages": []}, "the chat has no answer"),
        ({"messages": None}, "'messages' should be a list of messages, got null"),
        ({"messages": "Hi"}, "'messages' should be a list of messages, got 'Hi'"),
        ({"messages": [{"from": "gpt"}]}, r"messages\[0\] should be an object with 'role' and 'content', got {'from'"),
        ({"messages": turns("Q", None)}, r"'messages\[1\].content' should be text, got null"),
        ({"messages": turns([{"type": "image"}], "A")}, r"'messages\[0\].content' should be text"),
        ({**CHAT, "tools": "[f"}, "'tools' should be a list"),
        ({"prompt": "Q", "completion": ""}, "the record has no answer"),
        ({"prompt": "Q", "completion": 4}, "'completion' should be text, got 4"),
        ({"prompt": "Q", "response": "A"}, "the record has none of .* its keys are 'prompt', 'response'"),
    ],
)
def test_a_bad_chat_is_named(write, corpus_of, record, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: {message}"):
        corpus_of(write("a.jsonl", [CHAT, record]))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "a chat needs a chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("\n{% for %}", "its line 2"),
        ("nothing", "writes the answer in message 4 0 times"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of 0.3 seconds"),
        ("{{ 9 ** (9 ** 9) }}", "limit of 0.3 seconds"),
        ("{{ 'a' * 2 ** 32 }}", "more than 2 GiB"),
    ],
)
def test_a_template_is_held_to_its_sandbox(folder, write, corpus_of, monkeypatch, template, message):
    monkeypatch.setattr(chats, "SECONDS", 0.3)
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{message}"):
        corpus_of(write("a.jsonl", [CHAT]), tokenizer=folder(template))


def test_a_template_file_wins_and_its_change_is_noticed(folder, write, corpus_of):
    path, name = write("a.jsonl", [{"messages": turns("Q", "A")}]), folder([{"name": "default", "template": CHATML}])
    assert bracketed(corpus_of(path, tokenizer=name)) == ["<go>user\nQ<eot>\n<go>assistant\n[A<eot>]\n"]
    for mark in "12":
        template = "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}" + mark + "{% endfor %}\r\n"
        write("model/chat_template.jinja", "\ufeff" + template)
        assert bracketed(corpus_of(path, tokenizer=name)) == [f"2025Q{mark}[A{mark}]"]


def test_a_prompt_for_generation_and_where_its_answer_stops(folder, write):
    write("model/generation_config.json", {"eos_token_id": [1, 9]})
    template = ChatTemplate(TokenizerFiles(str(folder())))
    assert spelled(template.prompt(turns("Q"))) == "<go>user\nQ<eot>\n<go>assistant\n"
    assert template.stop_ids == {1, 3, 9}
    assert ChatTemplate(TokenizerFiles("bytes")).prompt(turns("é")).tolist() == [
        *(254, *"user: é".encode(), 255, *b"assistant: ")
    ]


def test_an_empty_text_does_not_hide_a_chat(write, corpus_of):
    assert corpus_of(write("a.jsonl", [CHAT | {"text": ""}])).digest == corpus_of(write("b.jsonl", [CHAT])).digest


@pytest.mark.parametrize("role", ["Assistant", "assistant "])
def test_a_misspelled_answer_among_others_is_not_left_untrained(write, corpus_of, role):
    path = write("a.jsonl", [{"messages": [*turns("Q", "yes", "R"), {"role": role, "content": "no"}]}])
    with pytest.raises(InputError, match=rf"line 1: messages\[3\].role is '{role}'"):
        corpus_of(path)
