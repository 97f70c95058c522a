"""`python -m bench_specs.kit.any_model.transformers_process FOLDER`, with a `Question` on stdin.

It writes its `Answer` into the folder.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from bench_specs.errors import UnsupportedError
from bench_specs.kit.any_model import building, checkpoints, configs
from bench_specs.kit.any_model.configs import Keys
from bench_specs.kit.any_model.describing import describe, first_line
from bench_specs.kit.any_model.messages import ANSWER_FILE, VALUES_FILE, Answer, Question
from bench_specs.kit.any_model.seeding import find_seeding
from bench_specs.kit.any_model.shrinking import shrunk_configs
from bench_specs.kit.any_model.tp_plans import largest_tp
from bench_specs.kit.any_model.trial import Trial, Untrainable, run_trial

_MOST_LAYERS = 1000
_MOST_IN_A_TRIAL = 20_000_000
"""Parameters. A larger model's trial is that of its shrunk twin."""
_SPELLINGS = {"vocab": "vocab_size", "max_positions": "max_position_embeddings"}


def answer(question: Question) -> tuple[Answer, dict[str, Tensor]]:
    """The answer, and the tensors to store beside it."""
    keys, left_out = configs.text_model_keys(json.loads(question.config))
    if question.checkpoint:
        places, converted = checkpoints.locate(keys, question.checkpoint)
        return Answer(places=places), converted
    if max(question.changes.get("layers", 0), _stated_layers(keys)) > _MOST_LAYERS:
        raise UnsupportedError(f"it has more than {_MOST_LAYERS:,} layers")
    if question.tp:
        return _answer_on_tp(keys), {}
    trial = problem = None
    if question.shrink:
        keys, trial = _shrunk(keys)
    keys = _changed(keys, question.changes)
    model = building.build(keys)
    if trial is None:
        is_small = model.num_parameters() <= _MOST_IN_A_TRIAL
        try:
            trial = run_trial(keys) if is_small else _shrunk(keys)[1]
        except Untrainable as refusal:
            problem = str(refusal)
        except Exception as error:
            # A twin may fail only because of how it was shrunk.
            problem = f"a training step that fails ({first_line(error)})" if is_small else None
    seeding = find_seeding(model)
    fields = describe(keys, trial, problem)
    fields["left_out"] = left_out or None
    return Answer(fields=fields, noise=seeding.noise), seeding.values


def _answer_on_tp(keys: Keys) -> Answer:
    from bench_specs.kit.any_model.split_trial import try_plan

    found = Answer()
    try:
        found.largest_tp = largest_tp(building.build(keys))
        try_plan(_shrunk(keys)[0])
    except UnsupportedError as refusal:
        found.why_no_tp = str(refusal)
    return found


def _stated_layers(keys: Keys) -> int:
    return int(keys.get(configs.own_spelling(keys, "num_hidden_layers")) or 0)


def _shrunk(keys: Keys) -> tuple[Keys, Trial]:
    cause = "no cut of its layers keeps each kind"
    try:
        for shrunk in shrunk_configs(keys):
            try:
                return shrunk, run_trial(shrunk)
            except (KeyError, IndexError, AttributeError) as error:
                cause = first_line(error)  # A layer may need one that was cut.
    except Untrainable:
        raise
    except Exception as error:
        cause = first_line(error)
    raise UnsupportedError(f"bench cannot shrink it ({cause}); edit a copy of its config instead")


def _changed(keys: Keys, changes: dict[str, int]) -> Keys:
    if not changes:
        return keys
    for name, key in _SPELLINGS.items():
        if name in changes:
            keys = keys | {configs.own_spelling(keys, key): changes[name]}
    if layers := changes.get("layers"):
        count = len(building.layer_list(building.build(keys))[1])
        if layers > count:
            raise UnsupportedError(f"model.layers can only cut its {count} layers short")
        keys = configs.with_layers(keys, count, range(layers))
    return configs.plain_keys(building.make_config(keys))


def _main(folder: Path) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    try:
        found, values = answer(Question.model_validate_json(sys.stdin.read()))
        if values:
            save_file(values, folder / VALUES_FILE)
            found.places |= {name: (VALUES_FILE, name) for name in values}
    except UnsupportedError as error:
        found = Answer(error=str(error))
    except Exception as error:
        traceback.print_exc()
        found = Answer(error=f"transformers cannot build it ({first_line(error)})")
    (folder / ANSWER_FILE).write_text(found.to_json(), encoding="utf-8")
    os._exit(0)  # torch takes long to shut down.


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
