"""Bridge's configuration of a training. Import it after `open_model`."""

import logging
import math
from typing import Any

from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.models.mla_provider import MLAModelProvider
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import config as bridge
from megatron.bridge.training import mixed_precision

from ...reporting import say
from ...torchrun import is_leader
from ...workspace import Workspace
from ..run import COLLECTIVE_MINUTES
from .recipe import Execution, Recipe
from .rows import Rows, round_up
from .settings import apply_settings


def configure(workspace: Workspace, provider: Any, recipe: Recipe, execution: Execution) -> Any:
    rows = _rows(workspace, provider, recipe, execution)
    provider.seq_length = rows.seq_length
    config = bridge.ConfigContainer(
        model=_model(provider, recipe, execution),
        dataset=rows,
        optimizer=_optimizer(recipe),
        scheduler=bridge.SchedulerConfig(
            lr_decay_style="cosine",
            lr_warmup_iters=int(recipe.warmup_ratio * recipe.steps),
            start_weight_decay=recipe.weight_decay,
            end_weight_decay=recipe.weight_decay,
        ),
        mixed_precision=_precision(recipe),
        ddp=bridge.DistributedDataParallelConfig(
            use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
        ),
        train=bridge.TrainingConfig(
            train_iters=recipe.steps,
            global_batch_size=recipe.global_batch_size,
            micro_batch_size=rows.micro_batch_size,
            exit_signal_handler=True,
        ),
        validation=bridge.ValidationConfig(eval_iters=0, eval_interval=None),
        tokenizer=bridge.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=provider.vocab_size),
        checkpoint=bridge.CheckpointConfig(
            pretrained_checkpoint=str(workspace.path(recipe.converted)),
            save=str(recipe.checkpoints(workspace).drafts),
            async_save=execution.async_save,
            also_save_hf_checkpoint=bool(recipe.lora_rank),  # The adapter, in PEFT's format.
        ),
        peft=_adapter(provider, recipe) if recipe.lora_rank else None,
        dist=bridge.DistributedInitConfig(distributed_timeout_minutes=COLLECTIVE_MINUTES),
        rng=bridge.RNGConfig(seed=recipe.seed),
        logger=bridge.LoggerConfig(logging_level=logging.WARNING),
        # The run looks for NaN, on all ranks at once and with a message that helps.
        rerun_state_machine=bridge.RerunStateMachineConfig(check_for_nan_in_loss=False),
    )
    if recipe.device == "cpu":
        from . import cpu

        cpu.adapt_training(config)
    apply_settings(config, recipe.options or {})
    return config


def _adapter(provider: Any, recipe: Recipe) -> LoRA:
    """Experts get none, as an adapter that they share can be neither streamed into them nor widely served."""
    inputs = ["qkv"]
    if provider.multi_latent_attention:
        queries = ["q_down_proj", "q_up_proj"] if provider.q_lora_rank else ["q_proj"]
        inputs = [*queries, "kv_down_proj", "kv_up_proj"]
    layers = [*inputs, "proj", *([] if provider.num_moe_experts else ["fc1", "fc2"])]
    return LoRA(
        target_modules=[f"linear_{name}" for name in layers], dim=recipe.lora_rank, alpha=recipe.lora_alpha
    )


def _rows(workspace: Workspace, provider: Any, recipe: Recipe, execution: Execution) -> Rows:
    at_once, context = execution.micro_batch_size, execution.context_parallel
    if at_once > 1 and not _keeps_packed_rows_apart(provider):
        at_once = 1
        if is_leader():
            say("This model's layers may not keep packed rows apart, so it trains on one row at a time.")
    # Context parallelism cuts each row into two pieces a rank. Sequence parallelism then cuts what a rank holds,
    # and FP8's kernels want multiples of 16.
    batch_multiple = context * math.lcm(8, recipe.tensor_parallel * (16 if recipe.fp8 else 1))
    return Rows(
        folder=str(workspace.path(recipe.tokens)),
        seq_length=round_up(recipe.max_length, batch_multiple),
        global_batch_size=recipe.global_batch_size,
        micro_batch_size=at_once,
        seed=recipe.seed,
        row_multiple=2 * context if context > 1 else 1,
        batch_multiple=batch_multiple,
        enable_in_batch_packing=at_once > 1,
        dataloader_type="external",
    )


def _keeps_packed_rows_apart(provider: Any) -> bool:
    """TransformerEngine's plain attention does. Linear attention, sinks and a model's own layers may not."""
    return (
        type(provider) in (GPTModelProvider, MLAModelProvider)
        and not provider.experimental_attention_variant
        and provider.softmax_type == "vanilla"
    )


def _model(provider: Any, recipe: Recipe, execution: Execution) -> Any:
    provider.tensor_model_parallel_size = recipe.tensor_parallel
    provider.pipeline_model_parallel_size = recipe.pipeline_parallel
    provider.expert_model_parallel_size = recipe.expert_parallel
    provider.context_parallel_size = execution.context_parallel
    provider.sequence_parallel = recipe.tensor_parallel > 1
    provider.perform_initialization = False
    provider.hidden_dropout = provider.attention_dropout = 0.0
    provider.calculate_per_token_loss = True  # Every answer token weighs the same, however a batch is split.
    # Stages tell each other each micro-batch's length. The default dispatcher refuses that, even without experts.
    provider.variable_seq_lengths = recipe.pipeline_parallel > 1
    if provider.moe_token_dispatcher_type == "allgather":
        provider.moe_token_dispatcher_type = "alltoall"
    if execution.recompute != "none":
        provider.recompute_granularity = execution.recompute
    if execution.recompute == "full":
        provider.recompute_method, provider.recompute_num_layers = "uniform", 1
    return provider


def _optimizer(recipe: Recipe) -> Any:
    offload = recipe.optimizer_offload
    return bridge.OptimizerConfig(
        lr=recipe.learning_rate,
        min_lr=recipe.learning_rate / 10,
        weight_decay=recipe.weight_decay,
        adam_beta2=0.95,
        use_distributed_optimizer=True,
        optimizer_cpu_offload=offload,
        optimizer_offload_fraction=float(offload),
        overlap_cpu_optimizer_d2h_h2d=offload,
        use_precision_aware_optimizer=offload,  # Or the float32 weights would stay on the GPU.
    )


def _precision(recipe: Recipe) -> Any:
    if not recipe.fp8:
        return mixed_precision.bf16_mixed()
    precision = mixed_precision.bf16_with_fp8_current_scaling_mixed()
    precision.fp8_param_gather = False  # The weights stay in bfloat16, as an adapter and offloading need.
    return precision
