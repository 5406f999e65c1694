"""Readers of text that is still being written. `has_news` is called under the program's lock."""

from collections.abc import Callable
from typing import Any

from splitserve.common.transcript import Turn, Turns
from splitserve.lang.branch import Branch, Output
from splitserve.lang.execution import Execution

_CONTENT = "@CONTENT@"


class TextReader:
    def __init__(self, execution: Execution, branch: Branch, is_done: Callable[[], bool]) -> None:
        self._execution, self._branch, self._is_done = execution, branch, is_done
        self._turn = self._offset = 0
        self._turns: Turns = ()
        self._last = self.ended = False

    def has_news(self) -> bool:
        turns = self._turns = self._branch.turns
        self._last = self._is_done()
        return self._last or (len(turns) - 1, len(turns[-1].text)) != (self._turn, self._offset)

    def take(self) -> str:
        turns = self._turns
        text = turns[self._turn].text[self._offset :]
        for index in range(self._turn + 1, len(turns)):
            text += self._seam(turns[: index + 1]) + turns[index].text
        self._turn, self._offset, self.ended = len(turns) - 1, len(turns[-1].text), self._last
        return text

    def meta(self) -> dict[str, Any]:
        return {}

    def _seam(self, turns: Turns) -> str:
        """What the template writes before the last turn. It may rewrite the turns themselves."""

        def after_content(outline: Turns) -> str:
            rendered = self._execution.backend.render(outline)
            return rendered.rpartition(_CONTENT)[2]

        before = tuple(Turn(turn.role, _CONTENT if turn.role else "") for turn in turns[:-1])
        seam = after_content((*before, Turn(turns[-1].role, "")))
        return seam if before[-1].role else seam.removeprefix(after_content(before))


class VariableReader:
    def __init__(
        self, branch: Branch, name: str, is_set: Callable[[], bool], read: Callable[[str], Any]
    ) -> None:
        self._branch, self._name, self._is_set, self._read = branch, name, is_set, read
        self._output: Output | None = None
        self._offset, self.ended = 0, False

    def has_news(self) -> bool:
        if output := self._branch.first_outputs.get(self._name):
            self._output = Output(**vars(output))
            return output.done or len(output.text) > self._offset
        return self._is_set()

    def take(self) -> Any:
        if not (output := self._output):  # No call sets it.
            self.ended = True
            return self._read(self._name)
        text, self._offset, self.ended = output.text[self._offset :], len(output.text), output.done
        return text

    def meta(self) -> dict[str, Any]:
        return self._output.meta() if self._output else {}
