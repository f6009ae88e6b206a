"""`umbel batch`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from umbel.cli.flags import given, model_and_options, model_flags, option_flags
from umbel.cli.prompt_input import chat_flags, wrap
from umbel.errors import UmbelError
from umbel.options import Options

if TYPE_CHECKING:
    from umbel.jobs.reading.input_file import InputFile
    from umbel.jobs.recipe import Recipe

_FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
_RECIPE = ("column", "template", "chat", "system", "system_template", "labels", "score_column")
_RAY_SETTINGS = ("workers", "cpus_per_worker", "gpus_per_worker", "retries")


def _number(flag: str, text: str, least: int = 1, most: int | None = None) -> click.Option:
    return click.Option([flag], type=click.IntRange(least, most), metavar="N", help=text)


@click.command(
    params=[
        click.Argument(["input_path"], type=Path, metavar="INPUT"),
        click.Argument(["output_path"], type=Path, metavar="OUTPUT", required=False),
        click.Option(["--column"], metavar="NAME", help="The field that holds the prompt."),
        click.Option(
            ["--template"],
            metavar="TEXT|FILE",
            help='Make the prompt from fields: "Summarise {doc.title}: {text}".',
        ),
        *chat_flags(),
        click.Option(
            ["--system-template"], metavar="TEXT|FILE", help="Make the system message from fields."
        ),
        click.Option(
            ["labels", "--score"],
            multiple=True,
            metavar="LABEL",
            help="Classify: score this continuation, and generate nothing. Repeatable.",
        ),
        click.Option(
            ["--score-column"],
            multiple=True,
            metavar="NAME",
            help="Classify by each row's own labels: one field with a list, or repeated, a field "
            "for each label.",
        ),
        _number("--limit", "Stop at this many rows. The job without it carries on from there."),
        click.Option(
            ["--dry-run"],
            is_flag=True,
            help="Print the first prompts, and count the tokens and the rows that won't fit.",
        ),
        click.Option(
            ["--format"], type=click.Choice(_FORMATS), help="The input's, if its name misleads."
        ),
        click.Option(["--encoding"], metavar="NAME", help="The input's, such as shift_jis."),
        click.Option(["--no-quoting"], is_flag=True, help="In CSV or TSV, quotes are just text."),
        click.Option(["--overwrite"], is_flag=True, help="Replace an output that cannot resume."),
        _number("--concurrency", "Rows in an engine at once.  [default: 128]", most=4096),
        click.Option(["--ray"], is_flag=True, help="Run on Ray: a local one, without an address."),
        click.Option(["--ray-address"], metavar="auto|HOST:PORT", help="The cluster to run on."),
        _number("--workers", "Ray actors, each with an engine. Unset, as many as fit."),
        _number("--cpus-per-worker", "Unset, up to 4, or an equal share of this machine."),
        click.Option(
            ["--gpus-per-worker"],
            type=click.FloatRange(0, 1024),
            metavar="N",
            help="GPUs for each actor, or a fraction of one.",
        ),
        _number("--retries", "Restarts of an actor, and retries of its rows.  [default: 3]", 0),
        *option_flags("generate", "beam_search", "score"),
        *model_flags(),
    ]
)
def batch(input_path: Path, output_path: Path | None, **flags: Any) -> None:
    """Answer each row of INPUT, and write OUTPUT as JSON Lines, CSV, TSV or Parquet.

    INPUT is text with a prompt a line, JSON Lines, a JSON array, CSV, TSV, Parquet or OpenAI's
    batch requests, and may be gzipped. After an interruption, the same command finishes the job.
    """
    from umbel.cli.batch_progress import BatchProgress  # other commands pay for none of these
    from umbel.jobs.job import JobSpec, run_job
    from umbel.jobs.output import Output, table_format
    from umbel.jobs.recipe import Recipe

    options = given(flags)
    seed = options.pop("seed", None)
    Options.parse({"seed": seed})
    wrap("", flags["chat"], flags["system"])  # refuses --system without --chat
    asked = {name: flags[name] for name in _RECIPE}
    model, load = model_and_options(flags)
    work = JobSpec(model, load, Recipe(options, **asked, models=[model, *flags["lora"]]))
    work = work._replace(concurrency=flags["concurrency"] or work.concurrency)
    hire = _hiring(flags)
    if flags["dry_run"]:
        from umbel.cli.batch_preview import preview_lines
        from umbel.jobs.preview import preview

        if output_path:
            table_format(output_path)  # refuses a name as the job would
        rows = _opened(input_path, work.recipe, flags).rows(0, flags["limit"])
        click.echo("\n".join(preview_lines(preview(work, rows))))
        return
    if output_path is None:
        raise click.UsageError("Missing argument 'OUTPUT'.")
    with Output(output_path, input_path, overwrite=flags["overwrite"]) as output:
        source = _opened(input_path, work.recipe, flags)
        with BatchProgress(min(flags["limit"] or source.count, source.count)) as progress:
            tally = run_job(source, output, work, seed, hire, progress.show, flags["limit"])
    click.echo(progress.summary(output_path, source.count), err=True)
    if tally.errors:
        raise UmbelError(
            f"{tally.errors:,} of {tally.rows:,} rows failed, and have an error in {output_path}. "
            f"{tally.first_error}"
        )


def _opened(path: Path, recipe: "Recipe", flags: dict[str, Any]) -> "InputFile":
    from umbel.jobs.doubts import Doubts
    from umbel.jobs.reading.input_file import InputFile

    doubts, told = Doubts(recipe), (flags["format"], flags["encoding"])
    quoting = not flags["no_quoting"]
    source = InputFile(path, recipe.wanted, *told, quoting=quoting, watch=doubts.watch)
    doubts.report()
    return source


def _hiring(flags: dict[str, Any]) -> Any:
    from umbel.jobs.job import this_process
    from umbel.jobs.ray_pool import RayOptions, ray_pool

    settings = {name: flags[name] for name in _RAY_SETTINGS if flags[name] is not None}
    if flags["ray"] or flags["ray_address"] is not None:
        return partial(ray_pool, RayOptions(flags["ray_address"], **settings))
    for name in settings:
        raise click.UsageError(f"--{name.replace('_', '-')} needs --ray.")
    return this_process
