"""Readers that stream a program's text while it is being written.

A caller waits until a reader's `has_news` is true. That method runs under the program's lock, and
takes a snapshot of the text. The caller then calls `take` without the lock, because rendering the
text may need a request to the server.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from splitserve.common.transcript import Turn, Turns
from splitserve.lang.branch import Branch, Output
from splitserve.lang.execution import Execution

_PLACEHOLDER = "@CONTENT@"


class TextReader:
    """Streams all the text of a branch, with what the chat template writes between its turns."""

    def __init__(self, execution: Execution, branch: Branch, is_done: Callable[[], bool]) -> None:
        self._execution = execution
        self._branch = branch
        self._is_done = is_done
        # How far it has read: a turn's index, and an offset in that turn's text.
        self._turn = 0
        self._offset = 0
        self._snapshot: Turns = ()
        self._snapshot_is_final = False
        self.ended = False

    def has_news(self) -> bool:
        """Take a snapshot of the branch, and return whether it has new text or has finished."""
        self._snapshot = self._branch.turns
        self._snapshot_is_final = self._is_done()
        end = len(self._snapshot) - 1, len(self._snapshot[-1].text)
        return self._snapshot_is_final or end != (self._turn, self._offset)

    def take(self) -> str:
        """Return the text of the snapshot that has not been read yet."""
        turns = self._snapshot
        text = turns[self._turn].text[self._offset :]
        for index in range(self._turn + 1, len(turns)):
            text += self._separator(turns[: index + 1]) + turns[index].text
        self._turn = len(turns) - 1
        self._offset = len(turns[-1].text)
        self.ended = self._snapshot_is_final
        return text

    def meta_info(self) -> dict[str, Any]:
        """Return an empty dict, since only a variable has `meta_info`."""
        return {}

    def _separator(self, turns: Turns) -> str:
        """Return what the template writes just before the last turn.

        A template may rewrite the turns' own text, so this renders placeholders instead.
        """

        def after_placeholders(outline: Turns) -> str:
            rendered = self._execution.backend.render(outline)
            return rendered.rpartition(_PLACEHOLDER)[2]

        before = tuple(Turn(turn.role, _PLACEHOLDER if turn.role else "") for turn in turns[:-1])
        separator = after_placeholders((*before, Turn(turns[-1].role, "")))
        if before[-1].role:
            return separator
        return separator.removeprefix(after_placeholders(before))


class VariableReader:
    """Streams the first call that sets a variable, or gives the whole value if no call sets it."""

    def __init__(
        self, branch: Branch, name: str, *, is_set: Callable[[], bool], read: Callable[[str], Any]
    ) -> None:
        self._branch = branch
        self._name = name
        self._is_set = is_set
        self._read = read
        self._snapshot: Output | None = None
        self._offset = 0
        self.ended = False

    def has_news(self) -> bool:
        """Take a snapshot of the call's output, and return whether it has grown or finished.

        If no call has begun to set the variable, return whether the variable can be read.
        """
        if output := self._branch.first_outputs.get(self._name):
            self._snapshot = replace(output)
            return output.done or len(output.text) > self._offset
        return self._is_set()

    def take(self) -> Any:
        """Return the text of the snapshot that has not been read yet."""
        output = self._snapshot
        if not output:  # No call sets the variable.
            self.ended = True
            return self._read(self._name)
        text = output.text[self._offset :]
        self._offset = len(output.text)
        self.ended = output.done
        return text

    def meta_info(self) -> dict[str, Any]:
        """Return the call's meta info as of the snapshot."""
        return self._snapshot.meta_info() if self._snapshot else {}
