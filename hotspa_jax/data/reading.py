"""How the records of one corpus are read, and the traps that reading them has found."""

import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass

from hotspa_jax.config.objective import RecordKind

# A run keeps the rules that it began with, so that it keeps its documents and their order. The first rules ignored
# `labels` and the other keys that qualify a record, read every file of a folder, and shuffled every source with Grain.
FIRST_RULES = 1
RULES = 2

Place = Callable[[int, int], str]  # names a source's number and a line of it in a message


@dataclass(frozen=True)
class Reading:
    """All that decides what a record means, beside the tokenizer."""

    text_key: str
    vocab_size: int
    rules: int = RULES
    kind: RecordKind = "documents"


class Trap(enum.Enum):
    """A record that trains, but likely not as its author meant. The value says so to the user."""

    DROPPED_TEXT = "the chat template leaves out or changes a message's text, so it is not trained on"
    DROPPED_REASONING = "the chat template leaves out an answer's reasoning, as many do before the last question"
    DROPPED_CALL = "the chat template leaves out a tool call, or its arguments"
    DROPPED_TOOLS = "the chat template leaves out the list of tools"
    DROPPED_DOCUMENTS = "the chat template leaves out the record's 'documents'; put their text in a message"
    NO_STOP = (
        "the chat template ends no answer with a special token, so the model does not learn to stop; "
        "use a template that does"
    )
    EMPTY_ANSWER = "an answer is empty, which teaches the model to say nothing"
    NO_CONTENT = "a message that is not an answer has no 'content', so it is written as an empty one"
    NO_ANSWER = "there is no answer to train on, so the record is left out"
    NO_TARGET = "the labels or the mask leave no target"
    ENCODED_TWICE = "the chat template encodes a text that is JSON already, so its quotes are escaped twice"
    TEMPLATED_TWICE = "a message holds one of the chat template's own special tokens, as if it were formatted already"
    CHAT_AS_TEXT = "a text is a chat written as JSON, and is trained as it stands; name its key 'messages'"
    WEIGHTED_QUESTION = "a message that is not the assistant's has the weight 1, but only answers are trained"
    UNUSED_KEY = "a class's 'labels' or a 'weight' has no effect: the record is trained like any other"
    UNREAD_KEY = (
        "a record has words under a key that its kind does not read, such as 'context', 'system' or 'prompt', "
        "and they are left out; move them into its messages or its prompt"
    )
    TEXT_BESIDE_CHAT = (
        "a record has both a text and a chat or an instruction, and all of the text is trained; "
        "to train on the answers alone, set data.text_key to messages"
    )
    UNTRAINED_ROLE = "a message's role looks like the model's, but only 'assistant' is trained"
    KEPT_RULES = (
        "a key such as 'labels', 'attention_mask' or 'weight' is still ignored, because this run began under "
        "an earlier version that ignored it; a new run honours or refuses it"
    )
    TIED_PAIR = "'chosen' and 'rejected' are the same, so the pair teaches nothing"
    PROMPT_TWICE = "both answers start with the prompt, which therefore stands twice; leave out 'prompt', or cut it off"
    MESSAGES_AS_TEXT = "a text is a list of messages written as JSON, and is taken as it stands; store it as a list"
    HAS_EXTRAS = "a record's 'extras' have no effect without a loss of your own"
    RENDERED_ANEW = ""  # an earlier version may have rendered the chat otherwise; `checkpoint.resume` tells if it did


Found = dict[str, tuple[int, int, int]]  # by a trap's name: its count of records, and the first one's source and line
Report = Callable[[Trap], None]  # is told of a trap in the current record


class Traps:
    """A tally of traps. Threads may share it."""

    def __init__(self) -> None:
        self.found: Found = {}
        self._lock = threading.Lock()

    def __contains__(self, trap: Trap) -> bool:
        return trap.name in self.found

    def add(self, trap: Trap, source: int, line: int) -> None:
        with self._lock:
            before, first_source, first_line = self.found.get(trap.name, (0, source, line))
            if (first_source, abs(first_line)) < (source, abs(line)):
                source, line = first_source, first_line
            self.found[trap.name] = (before + 1, source, line)


def trap_warnings(found: Found, place: Place) -> list[str]:
    """One line for each trap in `Traps.found`."""
    lines = []
    for trap in Trap:
        if trap.name in found and trap.value:
            count, source, line = found[trap.name]
            records = "1 record" if count == 1 else f"{count:,} records"
            lines.append(f"{trap.value} ({records}, first {place(source, line)})")
    return lines
