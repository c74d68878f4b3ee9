"""`rankmesh train`: supervised fine-tuning that resumes."""

import sys
from typing import Annotated, Any

from cyclopts import App, Parameter

from rankmesh.checkpoint.layout import step_folder
from rankmesh.checkpoint.store import open_store
from rankmesh.cli.config_file import apply_config_file
from rankmesh.cli.console import print_json
from rankmesh.cli.flags import DataFlags, Json, Model, Revision
from rankmesh.cli.progress import ProgressDisplay
from rankmesh.cli.rank_flags import RankOptions
from rankmesh.cli.whole_numbers import refuse_fractions
from rankmesh.pipeline.data_options import DataOptions
from rankmesh.pipeline.exports import record_export
from rankmesh.pipeline.job import Job, Outputs, check_lengths, describe, export_is_due, prepare
from rankmesh.pipeline.metrics import read_metrics
from rankmesh.pipeline.recipe import Recipe
from rankmesh.pipeline.stop import StopRequest
from rankmesh.pipeline.supervised import SupervisedLoop, open_slot

train = App(name="train", config=[apply_config_file, refuse_fractions])


@train.default
def _train(
    *,
    model: Model,
    data: str,
    revision: Revision = None,
    config: str | None = None,
    json: Json = False,
    outputs: Annotated[Outputs, Parameter(name="*", group="Output")],
    recipe: Annotated[Recipe, Parameter(name="*", group="Training")] = Recipe(),  # noqa: B008 (frozen)
    ranks: Annotated[RankOptions, Parameter(name="*", group="Ranks")] = RankOptions(),  # noqa: B008 (frozen)
    options: DataFlags = DataOptions(),  # noqa: B008 (frozen)
) -> int:
    """Fine-tune a model on a data file. The same command again resumes, on any number of ranks.

    Args:
        data: JSON Lines, a JSON array, CSV or Parquet; a path or an fsspec URL.
        config: A TOML file whose keys are these flags. Flags on the command line win.
    """
    with StopRequest() as stop:
        for settings in (outputs, recipe, options):
            settings.check()
        keywords = ranks.trainer_keywords()
        keywords.update(revision=revision, chat_template=options.template_text())
        # Only now, as it takes seconds: a mistyped flag is answered at once, and Ctrl-C shows no traceback.
        from rankmesh.mesh.trainer import Trainer, check_settings

        job = prepare(check_settings(model, **keywords).folder, data, options, recipe, outputs)
        check_lengths(job, ranks.max_tokens)
        exporting = export_is_due(job)
        display = ProgressDisplay(sys.stderr if json else sys.stdout, job.done, job.last_step)
        step, exported = job.done, None
        if step < job.last_step:
            display.say("\n".join(describe(job)))
        if step < job.last_step or exporting:
            with Trainer(model, **keywords) as trainer:
                slot = open_slot(trainer, job)
                if step < job.last_step:
                    with display:
                        SupervisedLoop(slot, job, stop, display).run()
                step = slot.step
                if exporting and outputs.export and not stop.signal:
                    slot.export(outputs.export).result()
                    exported = outputs.export
                    record_export(job.out, _checkpoint_url(job, step), open_store(exported))
        summary = _summary(job, step, exported)
        display.say(_closing_words(job, summary, exporting))
        if json:
            print_json(summary)
        # Not 0 while work is left, so that `rankmesh train && deploy` stops, and a scheduler runs the job again.
        unfinished = step < job.last_step or (exporting and not exported)
        return 128 + stop.signal if stop.signal and unfinished else 0


def _checkpoint_url(job: Job, step: int) -> str:
    return job.resumes.url if job.resumes and step == job.done else job.out.child(step_folder(step)).url


def _summary(job: Job, step: int, exported: str | None) -> dict[str, Any]:
    rows = read_metrics(job.out, step) or [{}]
    return {
        "status": "finished" if step >= job.last_step else "stopped",
        "step": step,
        "last_step": job.last_step,
        "resumed_from": job.done or None,
        "checkpoint": _checkpoint_url(job, step),
        "export": exported,
        "loss": rows[-1].get("loss"),
        "initial_eval_loss": rows[0].get("initial_eval_loss"),
        "eval_loss": rows[-1].get("eval_loss"),
        "skipped_rows": len(job.data.skipped),
        "truncated_rows": sum(row.truncated for row in job.data.rows),
    }


def _closing_words(job: Job, summary: dict[str, Any], exporting: bool) -> str:
    step, result = summary["step"], "PEFT adapter" if job.lora else "Hugging Face model"
    if summary["status"] == "stopped":
        return f"Stopped after step {step} of {job.last_step}. The same command again resumes from there."
    if step == job.done:
        ending = f"The run has already finished: {summary['checkpoint']} is at step {step}. "
        ending += "To train on, raise --steps or --epochs."
    else:
        ending = f"Finished at step {step}."
    if summary["export"]:
        return f"{ending}\nThe {result} is in {summary['export']}."
    if exporting:
        return f"{ending}\nStopped before the export. The same command again writes it."
    if job.outputs.export:
        return f"{ending}\nThe {result} of this step is already in {job.outputs.export}."
    return f"{ending}\nFor a {result}, run the same command with --export FOLDER."
