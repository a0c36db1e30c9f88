"""Defines linked parameters: keys that are not sampled, but follow another key's value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from orchestrator.config.dotted_keys import find
from orchestrator.config.schema.search_space import Choice, Params, Space, index_of


@dataclass(frozen=True)
class Link:
    source: str
    times: float = 1
    integer: bool = False
    # The key has `own_values[i]` where the source has `source_values[i]`. Of a range, they hold only a few.
    source_values: list[Any] = field(default_factory=list)
    own_values: list[Any] = field(default_factory=list)
    when: dict[str, list[Any]] = field(default_factory=dict)  # Elsewhere the source has no value.

    def value_at(self, source_value: Any) -> Any:
        if (index := index_of(source_value, self.source_values)) is not None:
            return self.own_values[index]
        return self.scaled(source_value)

    def product(self, number: float) -> Decimal:
        """Multiplies in decimals, so that three times 0.1 is 0.3."""
        return Decimal(str(number)) * Decimal(str(self.times))

    def scaled(self, number: float) -> float:
        product = self.product(number)
        return int(product.to_integral_value(ROUND_HALF_UP)) if self.integer else float(product)


Links = Mapping[str, Link]  # A link comes after the one that it follows.


def with_linked_values(links: Links, params: Mapping[str, Any], fixed: dict[str, Any]) -> Params:
    """Returns the params with each link's value worked out anew. `fixed` is the tree of other settings."""
    values = {key: value for key, value in params.items() if key not in links}
    for key, link in links.items():
        if (source_value := values.get(link.source, find(fixed, link.source))) is not None:
            values[key] = link.value_at(source_value)
    return values


def with_stand_ins(space: Space, links: Links) -> Space:
    """Returns every key that `parameters` sets, for checks that ask which values a key may have."""
    listed = {key: {repr(each): each for each in link.own_values}.values() for key, link in links.items()}
    return {**space, **{key: Choice(list(listed[key]), link.when) for key, link in links.items()}}


def followers(key: str, links: Links) -> list[str]:
    """Returns the linked keys whose values depend on a key, at any remove."""
    found = [key]
    for linked, link in links.items():
        if link.source in found:
            found.append(linked)
    return found[1:]
