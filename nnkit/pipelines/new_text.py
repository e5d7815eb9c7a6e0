"""From new tokens to text, a token at a time: what may be streamed, and where a stop string ends it."""

from collections.abc import Callable, Sequence

from nnkit.pipelines.base import Tokenizer
from nnkit.pipelines.text import WORD_START

_TAIL = 16  # tokens that are decoded again with each new one, since it may change their text
_INCOMPLETE = "\ufffd"  # a character of which not all bytes have come


def decode_new_tokens(tokenizer: Tokenizer, ids: Sequence[int], continues: bool) -> str:
    """The new text. If it `continues` a text, it keeps the leading spaces that SentencePiece drops."""
    text = tokenizer.decode(ids, skip_special_tokens=True)
    if not continues:
        return text
    tokens = tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=True)
    pieces = "".join(filter(None, tokens)).replace("<0x20>", WORD_START)  # a space as a byte
    spaces = len(pieces) - len(pieces.lstrip(WORD_START))
    return " " * spaces + text.lstrip(" ") if spaces else text


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """One token as it reads within a text. A special one gives its name."""
    return decode_new_tokens(tokenizer, [token], True) or tokenizer.decode([token])


class NewText:
    """The text of one answer. `stream` gets each piece once it cannot change or begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        continues: bool,
        stop_strings: Sequence[str] = (),
        stream: Callable[[str], object] | None = None,
    ) -> None:
        self.ids: list[int] = []
        self.has_stopped = False
        self._tokenizer = tokenizer
        self._continues = continues
        self._stops = stop_strings
        self._stream = stream
        self._text = ""
        self._sent = 0  # characters, in which no stop string begins
        self._head, self._start = "", 0  # the text before `ids[_start:]`

    def add(self, token: int) -> bool:
        """Take the next token, and return whether it has completed a stop string."""
        self.ids.append(token)
        if self._stream is None and not self._stops:
            return False
        text = self._decoded()
        starts = [at for stop in self._stops if (at := text.find(stop, self._sent)) >= 0]
        if starts:
            self._text, self.has_stopped = text[: min(starts)], True
            return True
        text = text.rstrip(_INCOMPLETE)
        if self._tokenizer.clean_up_tokenization_spaces:  # which joins "do n ' t" only at its end
            text = text.rsplit(" ", 3)[0]
        unsent = range(self._sent, len(text))
        begun = (at for at in unsent if any(stop.startswith(text[at:]) for stop in self._stops))
        self._send(text[: next(begun, None)])
        return False

    def finish(self) -> str:
        """The whole text, whose rest now goes to the stream."""
        if not self.has_stopped:
            self._text = decode_new_tokens(self._tokenizer, self.ids, self._continues)
        self._send(self._text)
        return self._text

    def _decoded(self) -> str:
        """The text so far. Only its tail is decoded again, so that a token's cost stays the same."""
        tokenizer, ids = self._tokenizer, self.ids[self._start :]
        text = self._head + decode_new_tokens(tokenizer, ids, self._continues and not self._start)
        if len(ids) > 2 * _TAIL:
            tail = decode_new_tokens(tokenizer, ids[-_TAIL:], False)
            if tail.strip() and _INCOMPLETE not in tail and text.endswith(tail):
                self._head, self._start = text[: -len(tail)], len(self.ids) - _TAIL
        return text

    def _send(self, text: str) -> None:
        if len(text) > self._sent:
            piece, self._sent = text[self._sent :], len(text)
            if self._stream is not None:
                self._stream(piece)
