"""What both sides are given: conversations, texts that split tokenizers, and a passage to compute."""

import itertools
from collections.abc import Mapping

from faultscope.engine.types import long_passage
from faultscope.verification.sides import Conversation, TokenSide

DEFAULT_TOKENS = 128

_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": "Which bird is that?"}
_REPLY = {"role": "assistant", "content": "That is a wren."}
_FOLLOW_UP = {"role": "user", "content": "And where does it nest?"}
_UNTIDY = {"role": "user", "content": " Which bird\nis that? \n"}
_TOOL: Mapping[str, object] = {
    "type": "function",
    "function": {
        "name": "find_bird",
        "description": "Look a bird up by its name.",
        "parameters": {
            "type": "object",
            "properties": {"name": {"type": "string", "description": "The common name."}},
            "required": ["name"],
        },
    },
}
_CALL: Mapping[str, object] = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": "call00001",
            "type": "function",
            "function": {"name": "find_bird", "arguments": {"name": "wren"}},
        }
    ],
}
_RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "find_bird", "content": "It nests in hedges."}

CONVERSATIONS = (
    Conversation("one question", [_QUESTION]),
    Conversation("a system message", [_SYSTEM, _QUESTION]),
    Conversation("several turns", [_QUESTION, _REPLY, _FOLLOW_UP]),
    Conversation("several turns after a system message", [_SYSTEM, _QUESTION, _REPLY, _FOLLOW_UP]),
    Conversation("a finished reply", [_QUESTION, _REPLY], opens_reply=False),
    Conversation("a question with spaces around it", [_UNTIDY]),
    Conversation("a question with tools", [_QUESTION], tools=[_TOOL]),
    Conversation("a tool's call and result", [_QUESTION, _CALL, _RESULT], tools=[_TOOL]),
)

COMMON_TEXTS = (
    "The wren sang twice, and then it was gone.",
    "I'm sure they'll say it's John's, but WE'VE SEEN she'd won't.",
    "3 33 333 3333 33333 1234567890 3.14159 1,000,000 2024-02-29 x86 v2.10 100%",
    "one  two   three    four        eight",
    "trailing spaces  ",
    "line\nline\n\nline\n\n\n  indented\r\n\ttabbed\t\ttwice \n end",
    "def area(r):\n    return 3.14 * r ** 2  # approx.\n\nif (a != b && c->d[0]) { x += 1; }\n",
    "x =  1\n    2,\n\t3",
    "https://example.org/a_b?c=1&d=%20 name@example.org C:\\dir\\file.txt $5 #tag",
    "camelCaseName HTTPServer snake_case ALLCAPS ... !!! ?! --- ((a)) \"quoted\" 'single'",
    "café naïve Ångström Straße señor Việt Nam İstanbul «oui» \N{EM DASH} “so”",
    "Привет, мир. Καλημέρα. مرحبا שלום नमस्ते สวัสดี",
    "今天天气很好。東京タワーへ行きます。안녕하세요 中文123abc",
    "🙂 🚀🚀 👍🏽 👩\u200d🔬 🇳🇴 ✅",
)
TEXTS = (
    *COMMON_TEXTS,
    " leading space",
    "cafe\u0301 a\u030a \ufb01n x\u00b2 \u00bd \uff21\uff11 \u0663\u0664",
    "no\u00a0break thin\u2009space wide\u3000space zero\u200bwidth",
)


def passage_tokens(side: TokenSide, n_tokens: int) -> list[int]:
    """The first tokens of a text of many kinds, which starts again if it is too short."""
    tokens = side.tokenize([long_passage()])[0]
    return list(itertools.islice(itertools.cycle(tokens), n_tokens))
