"""What must still be true in Python for a replay to do what the step would."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import eq, getitem, is_
from typing import Any, NamedTuple

from edgefuse.cuda_graphs.state.reach import Reference

MISSING = object()


class Guard(NamedTuple):
    """`read(holder, key)` gives `value`: that very object, or an equal one if `by_value`."""

    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    value: Any
    name: str
    by_value: bool = True
    is_mode: bool = False
    """It is likely to change back, as `training` does."""

    @classmethod
    def on(cls, read: Callable[[Any, Any], Any], holder: Any, name: str, **kind: bool) -> "Guard":
        return cls(read, holder, None, read(holder, None), name, **kind)

    def holds(self) -> bool:
        found = current_value(self)
        if found is self.value or not self.by_value:
            return found is self.value
        return type(found) is type(self.value) and found == self.value


class Guards:
    def __init__(self, guards: Iterable[Guard]) -> None:
        self._all = list(guards)
        # Constants are nearly always the same objects too, and that is quicker to see.
        by_reader = defaultdict(list)
        for guard in self._all:
            by_reader[guard.read].append(guard[1:4])
        self._groups: list[Any] = [
            (read, is_ if read in (getitem, getattr) else eq, *zip(*group, strict=True))
            for read, group in by_reader.items()
        ]

    def broken(self) -> list[Guard]:
        try:
            if all(
                all(map(are_same, map(read, holders, keys), values))
                for read, are_same, holders, keys, values in self._groups
            ):
                return []
        except (LookupError, AttributeError, ValueError):
            pass
        return [guard for guard in self._all if not guard.holds()]

    def are_for_another_mode(self) -> bool:
        broken = self.broken()
        return bool(broken) and all(guard.is_mode for guard in broken)

    def renewed(self) -> "Guards":
        """The same guards, on what is there now."""
        return Guards(guard._replace(value=current_value(guard)) for guard in self._all)

    def modes(self) -> "Guards":
        return Guards(guard for guard in self._all if guard.is_mode)


def current_value(place: Guard | Reference) -> Any:
    try:
        return place.read(place.holder, place.key)
    except (LookupError, AttributeError, ValueError):
        return MISSING
