"""GRPO with TRL's trainer, and rollouts from a Baton server. It runs on a CPU.

    pip install trl
    baton up HuggingFaceTB/SmolLM2-135M-Instruct --prefill 1 --decode 1 --dtype float32
    python examples/grpo.py

After each step the server gets the new weights, and its log-probabilities are compared with the
trainer's. TRL's `use_vllm` needs vLLM and a GPU in the trainer, so this uses its `rollout_func`.
"""

import argparse
import os
import tempfile

import requests
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from baton.trainer import WeightSender

TOLERANCE = 2e-4  # float32 sums in another order

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--steps", type=int, default=3)
options = parser.parse_args()
sender = WeightSender(options.url, os.environ.get("BATON_ADMIN_KEY"))


def complete(prompts, **fields):
    """Samples at temperature 1, whatever the checkpoint's defaults are."""
    body = {"prompt": prompts, "max_tokens": 12, "logprobs": 0, "return_token_ids": True}
    body |= {"model": options.model, "temperature": 1, "top_p": 1, "top_k": 0} | fields
    response = requests.post(f"{options.url}/v1/completions", json=body, timeout=600)
    response.raise_for_status()
    return response.json()


def roll_out(prompts, trainer):
    choices = complete(trainer.processing_class(prompts)["input_ids"])["choices"]
    return {
        "prompt_ids": [choice["prompt_token_ids"] for choice in choices],
        "completion_ids": [choice["token_ids"] for choice in choices],
        "logprobs": [choice["logprobs"]["token_logprobs"] for choice in choices],
    }


def reward_the_letter_e(completions, **_):
    return [text.count("e") / max(len(text), 1) for text in completions]


@torch.no_grad()
def difference(model, choice):
    """The most by which a choice's log-probabilities differ from the trainer's."""
    prompt, sampled = choice["prompt_token_ids"], torch.tensor(choice["token_ids"])
    logits = model(torch.tensor([prompt + choice["token_ids"]])).logits[0, len(prompt) - 1 : -1]
    own = logits.log_softmax(-1).gather(1, sampled[:, None])[:, 0]
    return (own - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().max().item()


class SendWeights(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        sender.send(model.named_parameters())  # the server may have those of an earlier run

    def on_step_end(self, args, state, control, model, **_):
        before = complete("The weather today is")
        name = sender.send(model.named_parameters())
        after = complete("The weather today is")
        stale, fresh = (difference(model, each["choices"][0]) for each in (before, after))
        print(f"step {state.global_step}: {name} is off by {fresh:.1e}, and was by {stale:.1e}")
        assert before["system_fingerprint"] != name == after["system_fingerprint"]
        assert fresh < TOLERANCE


with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        num_generations=4,
        learning_rate=1e-5,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = ["My favourite animal is", "Once upon a time", "The recipe begins with"]
    GRPOTrainer(
        options.model,
        reward_the_letter_e,
        config,
        Dataset.from_dict({"prompt": prompts}),
        callbacks=[SendWeights()],
        rollout_func=roll_out,
    ).train()
