"""Finds what a chat template would leave out without a word, by rendering marks in place of the real text.

Looking for the real text would not do: templates trim and escape it, and a tool's name may also occur in the content.
"""

from typing import Any

from rankmesh.pipeline.messages import Message
from rankmesh.pipeline.template import OTHER_TEMPLATE, Template
from rankmesh.spec.errors import DataError


def outline(messages: list[Message]) -> tuple[object, ...]:
    """Messages with the same outline take the same path through a template, so one check serves them all."""
    return tuple(
        (
            m["role"],
            bool(m["content"].strip()),
            _thinks_inline(m),
            "reasoning_content" in m,
            len(m.get("tool_calls", ())),
        )
        for m in messages
    )


def check_rendered(template: Template, messages: list[Message], first: int, tools: list[Any] | None) -> None:
    """The last message must be whole in the reply, and those from `first` on in the prompt.

    Messages before `first` were checked with an earlier turn, and the template may have rewritten them since.
    """
    marks = _Marks()
    history = messages[:first] + [marks.put_in(messages[i], i, trained=False) for i in range(first, len(messages) - 1)]
    prompt, reply = template.turn(history, marks.put_in(messages[-1], len(history), trained=True), tools)
    for mark, what in marks.meanings.items():
        if mark not in prompt and mark not in reply:
            raise DataError(f"the chat template leaves out {what}. {OTHER_TEMPLATE}")
    if tools and prompt == template.render(history, None, prompt=True):
        raise DataError(f"the chat template leaves out the list of tools. {OTHER_TEMPLATE}")


class _Marks:
    def __init__(self) -> None:
        self.meanings: dict[str, str] = {}

    def put_in(self, message: Message, index: int, *, trained: bool) -> Message:
        marked, where = dict(message), f"messages[{index}]"
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [call | {"function": self._function(where)} for call in calls]
        if message["content"].strip():
            what = "tool result in" if message["role"] == "tool" else f"{message['role']} text of"
            marked["content"] = self._new(f"the {what} {where}" + (", which also calls a tool" if calls else ""))
        # Templates drop the reasoning of earlier turns on purpose; only that of the trained turn must be there.
        if trained and _thinks_inline(message):
            marked["content"] = f"<think>\n{self._new(f'the reasoning of {where}')}\n</think>\n\n{marked['content']}"
        if trained and "reasoning_content" in message:
            marked["reasoning_content"] = self._new(f"the reasoning of {where}")
        return marked

    def _function(self, where: str) -> dict[str, Any]:
        name = self._new(f"a tool call of {where}")
        return {"name": name, "arguments": {"value": self._new(f"the arguments of a tool call of {where}")}}

    def _new(self, meaning: str) -> str:
        mark = f"RankmeshProbe{len(self.meanings)}x"
        self.meanings[mark] = meaning
        return mark


def _thinks_inline(message: Message) -> bool:
    reasoning, close, _ = message["content"].partition("</think>")
    return bool(close and reasoning.replace("<think>", "").strip())
