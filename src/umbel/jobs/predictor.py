"""The callable class for other people's Ray Data pipelines."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

import umbel
from umbel.arguments import LoadArgs, PredictorArgs
from umbel.decoding.randomness import fresh_seed
from umbel.errors import OptionError
from umbel.jobs.answers import answers, rehearse
from umbel.jobs.doubts import Doubts
from umbel.jobs.parquet_output import parsed_type, results_table
from umbel.jobs.reading.parquet_rows import arrow_rows
from umbel.jobs.recipe import Recipe
from umbel.options import LoadOptions, Options


class Predictor:
    """For `Dataset.map_batches`: it loads a model once, and answers each batch as `umbel batch`.

    `load` has the options of `umbel.load`, and `options` those of `generate` or, with `labels` or
    `score_column`, of `score`. A `seed` needs a column `row` that numbers the rows. See
    docs/batch.md.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        load: LoadArgs | None = None,
        column: str | None = None,
        template: str | os.PathLike[str] | None = None,
        chat: bool = False,
        system: str | None = None,
        system_template: str | os.PathLike[str] | None = None,
        labels: Sequence[str] = (),
        score_column: str | Sequence[str] = (),
        seed: int | None = None,
        **options: Unpack[PredictorArgs],
    ) -> None:
        parsed = Options.parse({"seed": seed}).seed
        if isinstance(parsed, list):
            raise OptionError("seed should be one number. A row's own goes in its options.")
        self._seed = parsed
        models = [os.fspath(model), *(LoadOptions.parse(load or {}).lora or ())]
        self._recipe = Recipe(
            options,
            models=models,
            column=column,
            template=template,
            chat=chat,
            system=system,
            system_template=system_template,
            labels=labels,
            score_column=score_column,
        )
        settings: LoadArgs = {"threads": _assigned_cpus(), **(load or {})}
        self._model = umbel.load(model, **settings)
        rehearse(self._model, self._recipe)

    def __call__(self, batch: Any) -> pa.Table:
        """Takes any of Ray's batch formats. The result has the columns of a Parquet output."""
        table = _as_table(batch)
        numbers: list[Any] = table["row"].to_pylist() if "row" in table.column_names else [None]
        numbered = all(type(number) is int and number >= 0 for number in numbers)
        if self._seed is not None and not numbered:
            raise OptionError(
                "seed needs a column 'row' that numbers the rows from 0, since Ray does not say "
                "where a batch stands. Add one, or leave the seed out."
            )
        rows = [*zip(numbers if numbered else range(len(table)), arrow_rows(table), strict=True)]
        recipe, doubts = self._recipe, Doubts(self._recipe)
        for number, fields in rows:
            if isinstance(fields, dict):
                doubts.watch(number, fields)
        doubts.report()
        seed = fresh_seed() if self._seed is None else self._seed
        records = list(answers(self._model, recipe, seed, rows))
        if not numbered:
            records = [record | {"row": None} for record in records]
        return results_table(
            records,
            table.to_struct_array(),
            scored=recipe.scores,
            numbered=bool(recipe.score_columns),
            parsed=parsed_type(lambda: [records]),
        )


def _as_table(batch: Any) -> pa.Table:
    if isinstance(batch, Mapping):
        return pa.table({name: _column(np.asarray(values)) for name, values in batch.items()})
    if isinstance(batch, pa.Table):
        return batch
    return pa.Table.from_pandas(batch, preserve_index=False)


def _column(values: Any) -> pa.Array:
    return pa.array(values.tolist() if values.ndim > 1 else values, from_pandas=True)


def _assigned_cpus() -> int | None:
    """Or else each actor of a machine would start a thread for each of its cores."""
    import ray

    if not ray.is_initialized() or not ray.get_runtime_context().get_actor_id():
        return None
    return max(int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)), 1)
