"""What the cells of a node table mean: numbers, categories, labels, splits, or nothing."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from edgefuse.choices import PARTS
from edgefuse.data.files.cells import (
    DATE,
    SPREADSHEET_ERROR,
    Cells,
    matches,
    shown,
)
from edgefuse.data.files.names import factorize, near_twins

Missing = Sequence[str | float] | None

PART_NAMES = {part: part for part in PARTS} | {"training": "train", "testing": "test"}
PART_NAMES |= {"valid": "val", "validation": "val"}

# What R, pandas, databases, statistics programs and spreadsheets write for no value.
_MISSING = (
    rf"(?i)|n/?a|n\.a\.?|[-+]?nan|nat|<na>|#na|null|\(null\)|\\N|\?+|-+|[.–—]|{SPREADSHEET_ERROR}"
)
# Among numbers these say the same, but among words they may be a class like any other.
_MAYBE_MISSING = r"(?i)\(?(none|nil|missing|unknown|undefined|unlabell?ed|blank)\)?"
# A number with thousands marks, a currency, a unit, or a sign as accountants write it.
_DRESSED_NUMBER = (
    r"[-+−(]?\p{Sc}? ?[-−]?(\p{Nd}{1,3}([.,'\pZ]\p{Nd}{3})+|\p{Nd}+)([.,．]\p{Nd}+)?"  # noqa: RUF001
    r"(\pZ?[\p{Sc}%]|\pZ\pL{1,3})?[-)]?"
)
_DAYS_BEFORE_1970 = 25_569  # as spreadsheets count them
# A whole-number label past this, and past the number of rows, is no class number.
_MOST_CLASSES = 10_000
_LONGEST_CLASS = 1000
# More than this is free text, where `Yes` beside `yes` is no slip.
_MOST_TYPED_CATEGORIES = 100


def read_feature(
    cells: Cells, missing: Missing, *, is_category: bool
) -> tuple[np.ndarray, list[str] | None]:
    """Numbers, or codes and the categories that they stand for. NaN where a cell is missing."""
    if missing is None and not is_category and not np.isnan(cells.numbers).any():
        return cells.floats(), None
    is_missing = _is_missing(cells, missing)
    is_numeric = ~np.isnan(cells.numbers) & ~is_missing
    is_text = ~is_numeric & ~is_missing
    if not is_category:
        advice = "; correct it, or list the column in category_columns or ignore_columns"
        text = cells.text.filter(is_text)
        is_vague = matches(text, _MAYBE_MISSING) & (missing is None)
        if is_vague.all():
            return cells.floats(~is_numeric), None
        if matches(text, DATE).mean() > 0.5 and not is_numeric.any():
            return _days(cells, is_missing, advice), None
        # A slip, or a way to write numbers, must not turn each number into a category.
        dressed = matches(text, _DRESSED_NUMBER).sum()
        if is_numeric.sum() + dressed > (~is_vague).sum() - dressed:
            is_missing[is_text] = is_vague
            return cells.floats(is_missing, advice), None
    if missing is None and is_text.any():
        is_missing &= ~_is_code_na(cells, is_text)
    codes, names = _classes(cells, is_missing)
    if not is_category and len(names) <= _MOST_TYPED_CATEGORIES:
        refuse_near_twins(cells, codes, names, "list the column in category_columns")
    return np.where(is_missing, np.nan, codes).astype(np.float32), names


def read_labels(
    cells: Cells, missing: Missing, task: str
) -> tuple[np.ndarray, list[str] | None] | None:
    """Classes with -1 where there is none, or targets with NaN; and the classes' names."""
    is_long = np.asarray(pc.binary_length(cells.text)) > _LONGEST_CLASS
    cells.refuse(is_long, f"label {{}} is longer than the limit of {_LONGEST_CLASS:,} bytes")
    is_missing = _is_missing(cells, missing)
    is_vague = matches(cells.text, _MAYBE_MISSING) & (missing is None)
    is_numeric = ~np.isnan(cells.numbers) & ~is_missing
    is_text = ~is_numeric & ~is_missing & ~is_vague
    if not (is_text | is_numeric).any():
        return None
    if is_text.any():
        problem = f"{{}} in {cells.title} is not a number"
        if task == "regression":
            cells.refuse(is_text, problem)
        dressed = matches(cells.text.filter(is_text), _DRESSED_NUMBER).sum()
        if task == "auto" and is_numeric.sum() + dressed > is_text.sum() - dressed:
            advice = "correct it, list it in missing_values, or set task: classification"
            cells.refuse(is_text, f"{problem}; {advice}")
        if missing is None:
            cells.refuse(
                is_vague | _is_code_na(cells, is_text),
                f"{{}} in {cells.title} could be a class or no label; set missing_values to the "
                "list of words that mean no label, or to []",
            )
        codes, names = _classes(cells, is_missing)
        if task == "auto":
            refuse_near_twins(cells, codes, names, "set task: classification")
        return codes, names

    targets = cells.floats(~is_numeric)
    numbers = np.where(is_numeric, cells.numbers, np.nan)
    known = numbers[is_numeric]
    is_whole = bool((known == known.round()).all())
    if task == "regression" or (task == "auto" and not is_whole):
        return targets, None
    if task == "auto":
        advice = "set task: classification or regression"
        cells.refuse(numbers < 0, f"label {{}} is negative; list it in missing_values, or {advice}")
        is_huge = numbers >= max(_MOST_CLASSES, len(cells))
        cells.refuse(is_huge, f"label {{}} is too large for the number of a class; {advice}")
    elif not (is_whole and 0 <= known.min() <= known.max() < len(cells)):
        classes = np.unique(known)
        codes = np.where(is_numeric, np.searchsorted(classes, numbers), -1)
        return codes, [f"{value:.15g}" for value in classes]
    return np.where(is_numeric, numbers, -1).astype(np.int64), None


def is_boolean(cells: Cells) -> bool:
    """Whether the column's numbers are all written as true or false."""
    return bool(matches(cells.text, "(?i)true|false")[~np.isnan(cells.numbers)].all())


def read_one_of_several_labels(cells: Cells, missing: Missing) -> np.ndarray:
    is_yes, is_no = matches(cells.text, "(?i)yes"), matches(cells.text, "(?i)no")
    is_missing = _is_missing(cells, missing) | matches(cells.text, _MAYBE_MISSING)
    advice = "; each of several label columns holds numbers, true/false or yes/no"
    return np.where(is_yes | is_no, is_yes, cells.floats(is_missing | is_yes | is_no, advice))


def read_split(cells: Cells, missing: Missing) -> dict[str, np.ndarray]:
    codes, names = _classes(cells, _is_missing(cells, missing) | matches(cells.text, "(?i)none"))
    parts = np.array([*(PART_NAMES.get(name.lower(), "?") for name in names), ""])[codes]
    cells.refuse(parts == "?", "the split {} is not train, val, test or empty")
    return {f"{part}_mask": parts == part for part in PARTS}


def read_mask(cells: Cells, missing: Missing) -> np.ndarray:
    is_true = (cells.numbers == 1) | matches(cells.text, "(?i)yes|y|t")
    is_false = (cells.numbers == 0) | matches(cells.text, "(?i)no|n|f")
    is_bad = ~(is_true | is_false | _is_missing(cells, missing))
    cells.refuse(is_bad, f"{{}} in {cells.title} is not true or false")
    return is_true


def is_one_word(cells: Cells, missing: Missing) -> bool:
    is_constant = len(cells.text.unique()) == 1
    return is_constant and not (
        _is_missing(cells, missing)[0] or matches(cells.text[:1], f"{DATE}|{_DRESSED_NUMBER}")[0]
    )


def _is_missing(cells: Cells, missing: Missing) -> np.ndarray:
    if not pa.types.is_string(cells.values.type):
        is_missing = np.isnan(cells.numbers)
    else:
        is_missing = matches(cells.text, _MISSING if missing is None else "").copy()
        if missing is None and is_missing.any() and cells.has_any(["+"]):
            is_missing &= ~matches(cells.text, "-+")  # a sign
    for value in missing or ():
        is_missing |= np.asarray(pc.equal(cells.text, str(value)))
        with suppress(ValueError):
            is_missing |= cells.numbers == float(value)
    return is_missing


def _is_code_na(cells: Cells, is_text: np.ndarray) -> np.ndarray:
    """Beside EU or APAC, NA may be North America."""
    has_codes = matches(cells.text.filter(is_text), "[A-Z]{2,5}").all()
    return matches(cells.text, "NA") & has_codes


def _days(cells: Cells, is_missing: np.ndarray, advice: str) -> np.ndarray:
    is_iso = matches(cells.text, r"\d{4}-\d\d-\d\d([ T].*)?")
    problem = f"{{}} in {cells.title} is not a date such as 2024-01-31{advice}"
    cells.refuse(~is_iso & ~is_missing, problem)
    text = cells.text.to_pandas().where(~is_missing)
    times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    days = ((times - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)
    cells.refuse(np.isnan(days) & ~is_missing, problem)
    return (days + _DAYS_BEFORE_1970).astype(np.float32)


def _classes(cells: Cells, is_missing: np.ndarray) -> tuple[np.ndarray, list[str]]:
    codes = np.full(len(cells), -1)
    if is_missing.all():
        return codes, []
    # pandas writes 7 as 7.0 as soon as the column has a gap.
    text = pc.replace_substring_regex(cells.text.filter(~is_missing), r"^(-?\d+)\.0$", r"\1")
    codes[~is_missing], names = factorize(text)
    return codes, names.to_pylist()


def refuse_near_twins(cells: Cells, codes: np.ndarray, names: list[str], option: str) -> None:
    if twins := near_twins(names):
        rows = [int((codes == code).argmax()) for code in twins[0][:2]]
        cells.refuse_at(
            max(rows),
            f"{{}} in {cells.title} is nearly the same as {shown(names[codes[min(rows)]])}; "
            f"spell them alike, or {option} to keep both",
        )
