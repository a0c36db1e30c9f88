"""Finds the column that plays each role."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import combinations

from trials.data.errors import excerpt
from trials.data.table import Table
from trials.errors import SettingError, suggestion
from trials.spec import Role


def folded(name: str) -> str:
    """Returns a column's name without the differences that people do not mean: case, spaces, hyphens."""
    plain = unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().casefold()
    return re.sub(r"[\s_-]+", "_", plain)


def is_answer(role: Role) -> bool:
    """Says whether a role is what the model should give, as against what it is given."""
    return role.kind in ("class", "classes", "number", "tags", "reply") or role.name == "target"


def positions(width: int) -> list[str]:
    """Returns the names of the columns of a file that has no header."""
    return [str(number) for number in range(1, width + 1)]


class ColumnFinder:
    no_header = "set data.header to false"
    rows_may_differ = False  # in the roles that they have, within a file and between files

    def __init__(self, roles: Sequence[Role], mapped: Mapping[str, str], has_header: bool = True) -> None:
        self.mapped, self.has_header = mapped, has_header
        taken = {folded(column) for column in mapped.values()}
        self.roles = {role.name: role for role in roles}
        self.needed = [role.name for role in roles if role.required or role.name in mapped]
        names = [name for name in self.roles if name in self.needed or name not in taken]
        self._wanted = {name: mapped.get(name, name) for name in names}

    def count_missing(self, header: Sequence[str]) -> int:
        """Counts the required columns that a header lacks."""
        present = {folded(name) for name in header}
        return sum(folded(self._wanted[role]) not in present for role in self.needed)

    def find(self, header: Sequence[str], place: str) -> dict[str, str]:
        """Returns each role's column, as the header spells it."""
        found = {}
        for role, wanted in self._wanted.items():
            matches = [name for name in header if name == wanted]
            matches = matches or [name for name in header if folded(name) == folded(wanted)]
            if len(matches) > 1:
                problem = f"{len(matches)} columns are named {wanted!r}. Rename all but one."
                raise SettingError(f"data.columns.{role}", f"{place}: {problem}")
            if matches:
                found[role] = matches[0]
            elif role in self.needed:
                raise self._missing(role, header, place)
        return found

    def by_position(self, row: Sequence[str], place: str, usual: Mapping[str, str]) -> dict[str, str]:
        """Returns each role's position in a file with no header. `usual` has those that need not be given."""
        found = {}
        for role in self.needed:
            given = self.mapped.get(role, "").strip()
            # A name is meant for the files that have a header.
            found[role] = given if given.isdigit() else usual.get(role, given)
            if found[role] not in positions(len(row)):
                problem = f"there is no column {given}" if given else "the columns have no names"
                raise SettingError(
                    f"data.columns.{role}",
                    f"{place}: {problem}. They count from 1 to {len(row)}, and this row has "
                    f"{excerpt(list(row))}. {self.how_to_number(role)}",
                )
        for role, other in combinations(found, 2):
            if found[role] == found[other] and is_answer(self.roles[role]) != is_answer(self.roles[other]):
                problem = f"column {found[role]} is given for two roles, {role} and {other}"
                raise SettingError(
                    f"data.columns.{other}", f"{place}: {problem}. {self.how_to_number(other)}"
                )
        return found

    def joined(self, table: Table) -> Table:
        """Returns the table with one cell for each role, where it found several columns for one."""
        return table

    def how_to_number(self, role: str) -> str:
        return f"Set data.columns.{role} to its column's number."

    def how_to_name(self, role: str) -> str:
        """Returns the advice for a column that is missing."""
        return f"Set data.columns.{role} to the right one."

    def _missing(self, role: str, header: Sequence[str], place: str) -> SettingError:
        others = {folded(column) for other, column in self._wanted.items() if other != role}
        choices = [name.strip() for name in header if name.strip() and folded(name) not in others]
        wanted, key = self._wanted[role], f"data.columns.{role}"
        fix = f"{self.how_to_name(role)} {suggestion(wanted, choices)}" if choices else "Add one."
        return SettingError(key, f"{place}: no column named {wanted!r}. {fix}")
