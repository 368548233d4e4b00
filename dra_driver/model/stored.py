"""What every value in a ledger file has in common."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True, slots=True)
class Stored:
    """Stored carries the fields that a later release wrote, so that a rewrite here keeps them."""

    later_fields: tuple[tuple[str, object], ...] = field(default=(), compare=False, repr=False)
