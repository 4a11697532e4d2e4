"""The part of PlanTrainer that stands around TRL's tokenising of the private records."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

from transformers import Trainer

_TURNS = ("prompt", "completion", "chosen", "rejected", "messages")
_TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs")


class QuietPreparation(Trainer):
    _given_records: Any

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, *others: Any, **named: Any
    ) -> Any:
        """Only TRL calls it. A subclass may pass on a copy of the records, so their name counts too."""
        inherited = super()._prepare_dataset

        def prepare(settings: Any) -> Any:
            return inherited(dataset, processing_class, settings, *others, **named)

        if dataset is not self._given_records and "train" not in (*others[-1:], named.get("dataset_name")):
            return prepare(args)
        with _quiet(args, getattr(processing_class, "tokenizer", processing_class)) as own:
            if column := _merged_column(dataset, processing_class, getattr(self, "chat_template", None)):
                self._object_to(
                    f"In train_dataset's {column!r}, datasets has added some records' keys to the others as "
                    "None, and the chat template reads them, so one record changes the others' text. Build "
                    'it again with Dataset.from_list(records, on_mixed_types="use_json"), from records '
                    "without those keys."
                )
            return self._prepared_privately(prepare, own)

    def _object_to(self, fault: str) -> None:
        warnings.warn(f"{fault} As it is, the certificate does not hold.", stacklevel=2)

    def _prepared_privately(self, prepare: Callable[[Any], Any], args: Any) -> Any:
        """`args` is a copy, which a subclass may change."""
        return prepare(args)


@contextmanager
def _quiet(args: Any, tokenizer: Any) -> Iterator[Any]:
    """TRL logs a prompt that tokenises oddly, a tokenizer logs a long record's length, and bars count."""
    import datasets  # Both come with TRL.
    import multiprocess

    own = copy(args)
    if multiprocess.get_context().get_start_method() != "fork":  # Other workers would have their own loggers.
        own.dataset_num_proc = None
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        # Whether it still warns of a long public record would tell whether a private one was long.
        stack.callback(setattr, tokenizer, "deprecation_warnings", dict(tokenizer.deprecation_warnings))
        if not datasets.are_progress_bars_disabled():
            stack.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        yield own


def _merged_column(dataset: Any, processing_class: Any, template: str | None) -> str | None:
    """Arrow gives all dicts in a column the same keys. This names a column where that changes some text."""

    def text(turns: list[Any]) -> str | None:
        try:
            return str(processing_class.apply_chat_template(turns, chat_template=template, tokenize=False))
        except Exception:  # TRL will report it, if it needs this text.
            return None

    features = dataset.features
    columns = [name for name in (*_TEMPLATE_OPTIONS, *_TURNS) if name in features]
    if "input_ids" in features or not columns:
        return None
    for record in dataset.with_format(None).select_columns(columns):
        own = {name: _without_gaps(record[name], features[name]) for name in columns}
        if own == record:
            continue
        for name in columns:
            if name in _TEMPLATE_OPTIONS:
                if own[name] != record[name]:
                    return name
            elif text(_conversation(own, name)) != text(_conversation(record, name)):
                return name
    return None


def _conversation(record: dict[str, Any], last: str) -> list[Any]:
    parts = (record.get(name) for name in dict.fromkeys(("prompt", last)))
    return [turn for part in parts if isinstance(part, list) for turn in part]


def _without_gaps(value: Any, feature: Any) -> Any:
    """Under a Json feature, which is no dict, a None is the record's own."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _without_gaps(x, feature[key]) for key, x in value.items() if x is not None}
    if isinstance(value, list):
        return [_without_gaps(x, getattr(feature, "feature", None)) for x in value]
    return value
