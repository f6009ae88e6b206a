"""The parts of the benchmark, which run and are stored one by one.

Each module has `measure(bench)`, which returns plain data for the results file, and
`render(data, everything)`, which makes Markdown blocks of it by name. `everything` is the data of
all sections, by theirs.
"""

from types import ModuleType

from benchmarks.sections import (
    adapters,
    costs,
    drafts,
    gguf,
    growth,
    isa,
    jobs,
    limits,
    models,
    overheads,
    patch,
    planning,
    pytorch,
    quantisation,
    release,
    server,
    shares,
    speculation,
    table,
    tools,
)

SECTIONS: dict[str, ModuleType] = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        limits,
        table,
        shares,
        growth,
        models,
        gguf,
        overheads,
        release,
        quantisation,
        speculation,
        drafts,
        isa,
        costs,
        tools,
        adapters,
        pytorch,
        patch,
        planning,
        server,
        jobs,
    )
}
