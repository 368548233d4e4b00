"""Tells pydantic how to read and write the types of `api`.

pydantic is imported only when it asks for a schema, so the agent's child processes never load it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T", bound=type)


class Convert(NamedTuple):
    """Convert is an Annotated marker. Its function runs on each value that pydantic reads."""

    function: Callable[[Any], Any]
    when: str = "after"  # "before" or "after" the type is checked

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        validator = getattr(core_schema, f"no_info_{self.when}_validator_function")
        return validator(self.function, handler(source))


def json_object(*, omit_empty: bool = False, **keys: str) -> Callable[[T], T]:
    """Makes a NamedTuple a JSON object. `keys` gives the JSON key of each field that differs.

    Unknown keys are ignored, and every field needs a default. An instance is accepted too, and so
    is the array that `json.dumps` makes of one.
    """

    def schema(cls: Any, _: Any, handler: Any) -> Any:
        from pydantic_core import core_schema as core

        types = {keys.get(name, name): hint for name, hint in cls.__annotations__.items()}
        defaults = dict(zip(types, cls(), strict=True))
        arrays = (list, cls)

        def as_dict(value: Any) -> Any:
            return dict(zip(types, value, strict=True)) if isinstance(value, arrays) else value

        def write(value: Any) -> Any:
            return {key: each for key, each in as_dict(value).items() if each or not omit_empty}

        fields = {key: core.typed_dict_field(handler.generate_schema(types[key])) for key in types}
        document = core.typed_dict_schema(fields, total=False)
        return core.no_info_after_validator_function(
            lambda found: tuple.__new__(cls, (defaults | found).values()),
            core.no_info_before_validator_function(as_dict, document),
            serialization=core.plain_serializer_function_ser_schema(write, return_schema=document),
        )

    def decorate(cls: T) -> T:
        cls.__get_pydantic_core_schema__ = classmethod(schema)  # type: ignore[attr-defined]
        return cls

    return decorate
