"""A small pre-training script on PaddleNLP's Trainer, with the arguments of its run_pretrain.py."""

from dataclasses import dataclass

import numpy as np
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments
from paddlenlp.transformers import AutoConfig, AutoModelForCausalLM


@dataclass
class Inputs:
    model_name_or_path: str
    max_seq_length: int


inputs, arguments = PdArgumentParser((Inputs, TrainingArguments)).parse_args_into_dataclasses()
config = AutoConfig.from_pretrained(inputs.model_name_or_path)
config.seq_length = inputs.max_seq_length
rows = np.random.default_rng(0).integers(40, size=(1000, inputs.max_seq_length + 1))
data = [{"input_ids": row[:-1], "labels": row[1:]} for row in rows]
trainer = Trainer(AutoModelForCausalLM.from_config(config), args=arguments, train_dataset=data)
trainer.is_pretraining = True
trainer.train()
