"""typing's NamedTuple, but quick to define.

That one compiles a constructor for each class, and the sixty classes of a launch would take a tenth of its start.
"""

from operator import itemgetter
from typing import TYPE_CHECKING

__all__ = ["NamedTuple"]

if TYPE_CHECKING:
    from typing import NamedTuple
else:

    class _WithFields(type):
        def __new__(cls, name, bases, namespace):
            made = super().__new__(cls, name, bases, namespace | {"__slots__": ()})
            made._fields = made.__match_args__ = tuple(made.__annotations__)
            made._field_defaults = {field: namespace[field] for field in made._fields if field in namespace}
            for index, field in enumerate(made._fields):
                setattr(made, field, property(itemgetter(index)))
            return made

    class NamedTuple(tuple, metaclass=_WithFields):
        def __new__(cls, /, *values, **named):
            for field in cls._fields[len(values) :]:
                if field not in named and field not in cls._field_defaults:
                    raise TypeError(f"{cls.__name__} needs {field}")
                values += (named.pop(field) if field in named else cls._field_defaults[field],)
            if named or len(values) > len(cls._fields):
                raise TypeError(f"{cls.__name__} takes one value for each of {cls._fields}")
            return tuple.__new__(cls, values)

        def _replace(self, /, **changes):
            changed = tuple.__new__(type(self), map(changes.pop, self._fields, self))
            if changes:
                raise TypeError(f"{type(self).__name__} has no field {min(changes)}")
            return changed

        __replace__ = _replace

        def _asdict(self):
            return dict(zip(self._fields, self, strict=True))

        def __getnewargs__(self):
            return tuple(self)

        def __repr__(self):
            fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
            return f"{type(self).__name__}({fields})"
