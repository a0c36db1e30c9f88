"""Checks a table's rows, and gives them as clean values."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trials.data.cells import as_label, as_list, as_text
from trials.data.conversations.layouts import has_turns
from trials.data.conversations.rows import conversation_rows
from trials.data.errors import CellError, NoLabel, excerpt
from trials.data.labels.classes import check_class_lists, check_classes
from trials.data.labels.label_lists import ListForm, find_form
from trials.data.labels.label_set import Labels
from trials.data.labels.tags import check_tags
from trials.data.labels.unlabelled import NumberMarks
from trials.data.numbers import as_number, find_decimal_mark
from trials.data.table import Table
from trials.errors import SettingError
from trials.spec import LABEL_KINDS, Role

TOTAL_NAMES = {"total", "totals", "grand total", "sum"}
MIN_SINGLE_WORDS = 10


class RowChecker:
    def __init__(
        self, roles: Sequence[Role], decimal: str | None, labels: Sequence[str] | None, warnings: list[str]
    ) -> None:
        if labels and not any(role.kind in LABEL_KINDS for role in roles):
            raise SettingError("data.labels", "this task has no classes or tags. Remove it")
        self.labels = Labels(labels)
        self._roles = roles
        self._decimal = decimal
        self._last_mark: str | None = None
        self._training_form: ListForm | None = None
        self._warnings = warnings

    def rows(self, table: Table, is_training: bool) -> Iterator[list[Any]]:
        """Yields each row's values, with labels by name. Only training rows may bring new labels."""
        if has_turns(self._roles):
            return conversation_rows(table, self._roles, self._warnings)
        return self._cell_rows(table, is_training)

    def _cell_rows(self, table: Table, is_training: bool) -> Iterator[list[Any]]:
        marks = NumberMarks()
        converters = [self._converter(table, index, is_training, marks) for index in range(len(self._roles))]
        columns = list(table.columns.values())
        lists = [index for index, role in enumerate(self._roles) if role.kind in ("words", "tags")]
        texts = [index for index, role in enumerate(self._roles) if role.kind in ("text", "words")]
        blanks: Counter[int] = Counter()
        first_blanks: dict[int, str] = {}
        count = longest = left_out = 0
        first_left_out = ""
        for place, cells in table.rows():
            row: list[Any] = []
            try:
                for convert, cell in zip(converters, cells, strict=True):
                    row.append(convert(cell, place))
            except CellError as error:
                if not isinstance(error, NoLabel) or lists:
                    raise table.origin.error(f"column {columns[len(row)]!r} {error}", place) from None
                left_out += 1
                first_left_out = (
                    first_left_out or f"{place}: column {columns[len(row)]!r} has {excerpt(error.mark)}"
                )
                continue
            if lists and len({len(row[index]) for index in lists}) > 1:
                lengths = " and ".join(f"{len(row[index])} in {columns[index]!r}" for index in lists)
                raise table.origin.error(f"each word needs one tag, but there are {lengths}.", place)
            for index in texts:
                if not any(row[index]) or (isinstance(row[index], str) and row[index].isspace()):
                    blanks[index] += 1
                    first_blanks.setdefault(index, place)
            count += 1
            longest = max(longest, len(row[lists[0]])) if lists else 0
            yield row
        if not count:
            raise table.origin.error("no row has a label." if left_out else "there are no rows.")
        if left_out:
            self._warnings.append(
                f"{first_left_out}, which stands for no label. "
                f"Such rows are left out: {left_out:,} of {left_out + count:,}."
            )
        if longest == 1 and count >= MIN_SINGLE_WORDS:
            fix = "Give each sentence one row, or save the words as CoNLL."
            raise table.origin.error(f"every row has a single word, so no word has its context. {fix}")
        for index, first in sorted(first_blanks.items()):
            empty = f"column {columns[index]!r} is empty in"
            if blanks[index] == count:
                fix = f"Set data.columns.{self._roles[index].name} to the right one, or remove the column."
                raise table.origin.error(f"{empty} every row. {fix}")
            share = f"{blanks[index]:,} of {count:,} rows"
            self._warnings.append(f"{first}: {empty} {share}, first here. They are kept.")
        if _looks_like_total(row):
            self._warnings.append(f"{place}: this last row looks like a total. If it is one, delete it.")
        self._check_label_count(table)
        self._check_answers(table, marks, is_training)

    def _check_answers(self, table: Table, marks: NumberMarks, is_training: bool) -> None:
        for role, column in zip(self._roles, table.columns.values(), strict=True):
            if role.kind == "number":
                self._warnings += marks.warnings(column)
            elif is_training and role.kind == "tags":
                self._warnings += check_tags(self.labels, table.origin, column)
            elif is_training and role.kind == "class" and not self.labels.are_given:
                self._warnings += check_classes(self.labels, table, column)
            elif is_training and role.kind == "classes" and not self.labels.are_given:
                self._warnings += check_class_lists(self.labels, table, column)

    def _check_label_count(self, table: Table) -> None:
        for role in self._roles:
            if role.kind in LABEL_KINDS and len(found := list(self.labels.first_places)) < 2:
                key = f"data.columns.{role.name}"
                raise SettingError(
                    key,
                    f"{table.origin.name}: training needs at least 2 labels, but column "
                    f"{table.columns[role.name]!r} has only {excerpt(found)}. "
                    f"Add rows with another, or set {key} to the right column.",
                )

    def _converter(
        self, table: Table, index: int, is_training: bool, marks: NumberMarks
    ) -> Callable[[Any, str], Any]:
        """Returns the function that takes a column's raw cell and its place, and gives the clean value."""
        role = self._roles[index]
        if role.kind == "text":
            return lambda cell, _: as_text(cell)
        if role.kind == "words":
            return lambda cell, _: [as_text(word) for word in as_list(cell)]
        if role.kind == "number":
            column = (cells[index] for _, cells in table.rows())
            mark = self._decimal or find_decimal_mark(column, table.delimiter, self._last_mark)
            self._last_mark = mark
            return lambda cell, place: marks.noted(as_number(cell, mark), place)
        class_names = table.class_names.get(role.name)
        if class_names and is_training:
            self.labels.declare(class_names)

        def label(cell: Any, place: str) -> str:
            name = self.labels.named(as_label(cell, class_names))
            if is_training:
                self.labels.add(name, place)
            else:
                self.labels.check(name)
            return name

        if role.kind == "classes":
            items = self._class_items(table, index, is_training)
            return lambda cell, place: sorted({label(item, place) for item in items(cell)})
        return (
            label
            if role.kind == "class"
            else lambda cell, place: [label(tag, place) for tag in as_list(cell)]
        )

    def _class_items(self, table: Table, index: int, is_training: bool) -> Callable[[Any], list[Any]]:
        """Returns the function that gives the classes in a raw cell, each as a name or an id."""
        known = set(self.labels.names())
        form = find_form(lambda: (cells[index] for _, cells in table.rows()), known, self._training_form)
        if is_training:
            self._training_form = form
        if form.width is None:
            return lambda cell: form.items(cell, known)
        if is_training and not known:
            self.labels.declare(map(str, range(form.width)))
        names, training = self.labels.names(), self._training_form
        # Names that were only found in the training rows have no order that a vector could follow.
        is_ordered = self.labels.are_given or (training and training.width)
        if len(names) != form.width or not is_ordered:
            raise table.origin.error(
                f"column {list(table.columns.values())[index]!r} has a 0 or a 1 for each of {form.width} "
                f"classes, and the labels are {excerpt(names)}. Name each, in order, in data.labels."
            )
        return lambda cell: [names[at] for at in form.positions(cell)]


def _looks_like_total(row: list[Any]) -> bool:
    names = {value.strip(": ").casefold() for value in row if isinstance(value, str)}
    return any(isinstance(value, float) for value in row) and bool(names & TOTAL_NAMES)
