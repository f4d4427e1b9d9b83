"""Parsing a template into a tree, by llama.cpp's grammar. A node is a tuple that starts with its kind."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

SyntaxNode = tuple[Any, ...]

SPACE = " \t\n\r\f\v"
_OPENING = re.compile(r"\{[{%#]-?")
_LEXEME = re.compile(
    r"""\s*(?:(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?P<number>\d+(?:\.\d+)?)|(?P<name>\w+)"""
    r"|(?P<end>-?[%}]\})|(?P<sign>[<>=!]=|\*\*|//|[-+~*/%<>=(){}\[\],.:|]))",
    re.ASCII | re.DOTALL,
)
_ESCAPES = dict(zip("ntrbfv\\'\"", "\n\t\r\b\f\v\\'\"", strict=True))


class TemplateError(Exception):
    """llama.cpp would fail at this point of a template."""


class _Lexeme(NamedTuple):
    kind: str
    text: str
    at: int


def parse(source: str) -> list[SyntaxNode]:
    source = re.sub(r"\r\n?", "\n", source).removesuffix("\n")
    parser = _Parser(source)
    try:
        return parser.body()
    except TemplateError as error:
        line = source.count("\n", 0, parser.next.at) + 1
        raise TemplateError(f"{error} (line {line})") from None


def _lexemes(source: str) -> Iterator[_Lexeme]:
    """Cut a template into lexemes, trimming its text as Jinja's `trim_blocks` and `lstrip_blocks` do."""
    at = 0
    while at < len(source):
        opening = _OPENING.search(source, at)
        tag, end = (opening[0], opening.start()) if opening else ("", len(source))
        text, before = source[at:end], source[max(at - 3, 0) : at]
        if tag.startswith(("{%", "{#")):
            text = re.sub(r"(?<=\n)[ \t]+\Z" if at else r"(?:^|(?<=\n))[ \t]+\Z", "", text)
        if before.endswith(("%}", "#}")):
            text = text.removeprefix("\n")
        text = text.lstrip(SPACE) if before.startswith("-") else text
        yield _Lexeme("output", text.rstrip(SPACE) if tag.endswith("-") else text, at)
        at = end + len(tag)
        if tag.startswith("{#"):
            if (at := source.find("#}", at) + 2) == 1:
                yield _Lexeme("stray", "a comment without an end", end)
                return
        elif tag:
            yield _Lexeme("sign", tag[:2], end)
            for lexeme in _inside_tag(source, at):
                yield lexeme
            at = lexeme.at


def _inside_tag(source: str, at: int) -> Iterator[_Lexeme]:
    """Each is placed at its end."""
    depth = 0
    while found := _LEXEME.match(source, at):
        kind, at = str(found.lastgroup), found.end()
        text = found[kind]
        if text == "}}" and depth > 0:
            text, at = "}", at - 1
        elif kind == "end":
            yield _Lexeme("sign", text[-2:], at)
            return
        depth += (text == "{") - (text == "}")
        yield _Lexeme("sign" if kind == "end" else kind, text, at)
    yield _Lexeme("stray", source[at:].lstrip(SPACE)[:1] or "the end", at)


def _unescaped(escape: re.Match[str]) -> str:
    if len(escape[1]) > 1:
        return chr(int(escape[1][1:], 16)).encode().decode("latin-1")
    if escape[1] not in _ESCAPES:
        raise TemplateError(f"there is no escape {escape[0]}")
    return _ESCAPES[escape[1]]


class _Parser:
    def __init__(self, source: str) -> None:
        self._rest = _lexemes(source)
        self._end = self.next = _Lexeme("stray", "the end", len(source))
        self._take()

    def _take(self) -> _Lexeme:
        taken, self.next = self.next, next(self._rest, self._end)
        return taken

    def _sees(self, *words: str) -> bool:
        return self.next.kind in ("sign", "name") and self.next.text in words

    def _skips(self, word: str) -> bool:
        return self._sees(word) and bool(self._take())

    def _expect(self, *words: str) -> None:
        for word in words:
            if not self._skips(word):
                raise TemplateError(f"expected '{word}', found '{self.next.text}'")

    def _name(self) -> str:
        if self.next.kind != "name":
            raise TemplateError(f"expected a name, found '{self.next.text}'")
        return self._take().text

    def body(self, *enders: str) -> list[SyntaxNode]:
        """Parse up to a statement of one of these names, which is then the next lexeme."""
        nodes: list[SyntaxNode] = []
        while enders or self.next is not self._end:
            if self.next.kind == "output":
                nodes.append(("constant", self._take().text))
            elif self._skips("{{"):
                nodes.append(self._expression())
                self._expect("}}")
            elif not self._skips("{%"):
                raise TemplateError(f"expected '{enders[-1] if enders else '{%'}', found {self.next.text}")
            elif self._sees(*enders):
                break
            else:
                nodes.append(self._statement(self._name()))
                self._expect("%}")
        return nodes

    def _block(self, *enders: str) -> list[SyntaxNode]:
        self._expect("%}")
        return self.body(*enders)

    def _closed_block(self, ender: str) -> list[SyntaxNode]:
        nodes = self._block(ender)
        self._take()
        return nodes

    def _else_block(self, ender: str) -> list[SyntaxNode]:
        return self._closed_block(ender) if self._take().text == "else" else []

    def _statement(self, name: str) -> SyntaxNode:
        match name:
            case "set":
                target = self._sequence(self._expression)
                if self._skips("="):
                    return ("set", target, self._sequence(self._expression))
                return ("set", target, ("block", self._closed_block("endset")))
            case "if":
                test, body = self._expression(), self._block("elif", "else", "endif")
                other = [self._statement("if")] if self._skips("elif") else self._else_block("endif")
                return ("if", test, ("block", body), ("block", other))
            case "for":
                target = self._sequence(self._primary)
                self._expect("in")
                items, body = self._expression(), self._block("else", "endfor")
                return ("for", target, items, body, ("block", self._else_block("endfor")))
            case "macro":
                target, parameters = ("name", self._name()), self._arguments()
                return ("set", target, ("macro", parameters, ("block", self._closed_block("endmacro"))))
            case "call":
                parameters = self._arguments() if self._sees("(") else []
                call = ("call", ("name", self._name()), self._arguments())
                return ("call block", call, parameters, ("block", self._closed_block("endcall")))
            case "filter":
                name, arguments = self._name(), self._arguments() if self._sees("(") else []
                return ("filter", ("block", self._closed_block("endfilter")), name, arguments)
            case "break" | "continue":
                return ("jump", name)
            case "generation" | "endgeneration":
                return ("constant", "")
        raise TemplateError(f"there is no statement '{name}'")

    def _sequence(self, item: Callable[[], SyntaxNode]) -> SyntaxNode:
        items = [item()]
        while self._skips(","):
            items.append(item())
        return ("tuple", items) if len(items) > 1 else items[0]

    def _expression(self) -> SyntaxNode:
        value = self._joined(self._conjunction, "or")
        if not self._skips("if"):
            return value
        test = self._joined(self._conjunction, "or")
        return ("if", test, value, self._expression()) if self._skips("else") else ("only if", test, value)

    def _joined(self, operand: Callable[[], SyntaxNode], *signs: str) -> SyntaxNode:
        left = operand()
        while self._sees(*signs):
            left = ("binary", self._take().text, left, operand())
        return left

    def _conjunction(self) -> SyntaxNode:
        return self._joined(self._comparison, "and")

    def _comparison(self) -> SyntaxNode:
        if self._skips("not"):
            return ("unary", "not", self._comparison())
        chain = left = self._sum()
        while self._sees("==", "!=", "<", ">", "<=", ">=", "in", "not"):
            if (sign := self._take().text) == "not":
                self._expect("in")
                sign = "not in"
            link = ("binary", sign, left, right := self._sum())
            chain, left = link if chain is left else ("binary", "and", chain, link), right
        return chain

    def _sum(self) -> SyntaxNode:
        return self._joined(lambda: self._joined(self._tested, "*", "/", "//", "%"), "+", "-", "~")

    def _tested(self) -> SyntaxNode:
        value = self._signed()
        while self._skips("|"):
            value = ("filter", value, self._name(), self._arguments() if self._sees("(") else [])
        while self._skips("is"):
            negated, name, arguments = self._skips("not"), self._name(), []
            starts_value = self.next.kind in ("number", "text", "name") or self._sees("{", "[")
            if self._sees("("):
                arguments = self._arguments()
            elif starts_value and not self._sees("and", "or", "else"):
                arguments = [self._signed()]
            value = ("test", value, name, arguments)
            value = ("unary", "not", value) if negated else value
        return value

    def _signed(self) -> SyntaxNode:
        if self._sees("+", "-"):
            return ("unary", self._take().text, self._signed())
        value = self._primary()
        while self._sees(".", "[", "("):
            if self._sees("("):
                value = ("call", value, self._arguments())
            elif self._take().text == "[":
                value = self._subscript(value)
            elif self.next.kind == "name":
                value = ("attribute", value, self._name())
            else:
                value = ("item", value, self._primary())
        return value

    def _subscript(self, value: SyntaxNode) -> SyntaxNode:
        bounds: list[SyntaxNode | None] = [None]
        while not self._skips("]"):
            if self._skips(":"):
                bounds.append(None)
            else:
                bounds[-1] = self._expression()
        if len(bounds) > 1:
            return ("slice", value, [*bounds, None][:3])
        return ("item", value, bounds[0] or ("name", ""))

    def _arguments(self) -> list[SyntaxNode]:
        self._expect("(")
        return self._listed(self._argument, ")")

    def _argument(self) -> SyntaxNode:
        if self._sees("*", "**"):
            return (self._take().text, self._expression())
        value = self._expression()
        return ("keyword", value[1], self._expression()) if value[0] == "name" and self._skips("=") else value

    def _listed(self, item: Callable[[], SyntaxNode], closer: str) -> list[SyntaxNode]:
        """Parse the items of a list, whose commas are optional."""
        items = []
        while not self._skips(closer):
            items.append(item())
            self._skips(",")
        return items

    def _pair(self) -> SyntaxNode:
        key = self._expression()
        self._expect(":")
        return ("tuple", [key, self._expression()])

    def _primary(self) -> SyntaxNode:
        if self.next.kind == "name":
            return ("name", self._name())
        if self.next.kind == "number":
            digits = self._take().text
            return ("constant", float(digits) if "." in digits else int(digits))
        if self._skips("["):
            return ("list", self._listed(self._expression, "]"))
        if self._skips("{"):
            return ("dict", self._listed(self._pair, "}"))
        if self._skips("("):
            value = self._sequence(self._expression)
            self._expect(")")
            return value
        texts = []
        while self.next.kind == "text":
            texts.append(re.sub(r"(?s)\\(x[0-9a-fA-F]{2}|.)", _unescaped, self._take().text[1:-1]))
        if not texts:
            raise TemplateError(f"expected a value, found '{self.next.text}'")
        return ("constant", "".join(texts))
